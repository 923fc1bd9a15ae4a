"""PNG. OpenCV codes 16-bit color, which Pillow truncates, and the ancillary chunks are copied here."""

import struct
import zlib
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property

import cv2
import numpy as np

from sdk.image_io.arrays import convert_dtype, get_channel_count, get_max_value
from sdk.image_io.color import ColorSpace
from sdk.image_io.formats import PNG, ImageFormat
from sdk.image_io.image import DecodedImage
from sdk.image_io.metadata.blocks import Metadata, NativeBlock
from sdk.image_io.metadata.exif import strip_exif_prefix
from sdk.image_io.metadata.photoshop import pack_iptc_resource
from sdk.image_io.pillow import PillowDecoder, save_with_pillow

type Chunk = tuple[bytes, bytes]
"""The type and the data of a chunk."""

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_HEADER_END = 33
_GRAY, _GRAY_WITH_ALPHA = 0, 4
_COLOR_CHUNKS = (b"gAMA", b"cHRM", b"sRGB", b"cICP", b"mDCV", b"cLLI")
_TEXT_CHUNKS = (b"tEXt", b"zTXt", b"iTXt")
_XMP_KEYWORD = b"XML:com.adobe.xmp"
_EXIF_KEYWORDS = (b"Raw profile type exif", b"Raw profile type APP1")
"""ImageMagick stored EXIF as hexadecimal text before the eXIf chunk existed."""
_METERS_PER_INCH = 0.0254
_UNIT_METER = b"\1"
"""The last byte of a pHYs chunk that gives a resolution, and not only a pixel aspect ratio."""


class PngDecoder(PillowDecoder):
    """Decodes PNG and APNG."""

    @cached_property
    def _chunks(self) -> list[Chunk]:
        return read_chunks(self.data)

    @cached_property
    def orientation(self) -> int:
        # Pillow decodes the pixels to search for EXIF after them, which a header query must not pay for.
        has_exif = any(
            name == b"eXIf" or data.startswith((_XMP_KEYWORD, *_EXIF_KEYWORDS)) for name, data in self._chunks
        )
        return super().orientation if has_exif else 1

    @property
    def bit_depth(self) -> int:
        return max(self._chunks[0][1][8], 8)

    def decode_pixels(self) -> np.ndarray:
        chunks = dict(self._chunks)
        stored_depth, color_type = chunks[b"IHDR"][8:10]
        if self.is_animated:
            return super().decode_pixels()
        if color_type == _GRAY and b"tRNS" in chunks:
            gray = np.asarray(self.image if stored_depth == 16 else self.image.convert("L"))
            max_value = get_max_value(gray.dtype)
            transparent_value = int.from_bytes(chunks[b"tRNS"][:2]) * max_value // (2**stored_depth - 1)
            return np.dstack([gray, np.where(gray == transparent_value, 0, max_value).astype(gray.dtype)])
        if stored_depth <= 8 or color_type == _GRAY:
            return super().decode_pixels()
        self.image.load()  # Unlike OpenCV, Pillow raises for truncated data.
        bgra = cv2.imdecode(np.frombuffer(self.data, np.uint8), cv2.IMREAD_UNCHANGED)
        if bgra is None:
            raise ValueError("libpng rejected its 16-bit pixel data")
        return bgra[..., [0, 3] if color_type == _GRAY_WITH_ALPHA else [2, 1, 0, 3][: bgra.shape[2]]]

    def read_color_space(self) -> ColorSpace:
        chunks = {name: data for name, data in self._chunks if name in _COLOR_CHUNKS}
        cicp = chunks.get(b"cICP", b"")
        return ColorSpace(cicp=(cicp[0], cicp[1]) if len(cicp) == 4 else None, png_chunks=chunks)

    def read_metadata(self) -> Metadata:
        metadata = super().read_metadata()
        exif, native_blocks = metadata.exif, []
        for name, data in self._chunks:
            keyword = data.partition(b"\0")[0] if name in _TEXT_CHUNKS else None
            if keyword in _EXIF_KEYWORDS:
                exif = exif or strip_exif_prefix(_decode_raw_profile(self.image.info.get(keyword.decode(), "")))
            elif keyword is not None and keyword != _XMP_KEYWORD:
                native_blocks.append(NativeBlock(PNG.name, f"PNG text {keyword.decode('latin-1')!r}", name, data))
            elif keyword is None and _is_safe_to_copy(name, data):
                native_blocks.append(NativeBlock(PNG.name, f"PNG chunk {name.decode('latin-1')}", name, data))
        omitted_labels = ("C2PA manifest",) if b"caBX" in dict(self._chunks) else ()
        return replace(
            metadata, exif=exif, comments=(), native_blocks=tuple(native_blocks), omitted_labels=omitted_labels
        )


def read_chunks(data: bytes) -> list[Chunk]:
    """Return the chunks of a PNG file other than pixel data.

    Raises:
        ValueError: A critical chunk is truncated or has a wrong checksum, which decoders tolerate in pixel data.
    """
    chunks, position, view = list[Chunk](), len(_SIGNATURE), memoryview(data)
    while position < len(data):
        length, name = struct.unpack_from(">I4s", data, position)
        end = position + 8 + length
        if name[:1].isupper() and data[end : end + 4] != zlib.crc32(view[position + 4 : end]).to_bytes(4):
            raise ValueError(f"its {name.decode(errors='replace')} chunk is incomplete or has a wrong checksum")
        if name == b"IEND":
            break
        if name not in (b"IDAT", b"fdAT"):
            chunks.append((name, data[position + 8 : end]))
        position = end + 4
    return chunks


def encode_png(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode `image` as PNG, or as 8-bit APNG if it is an animation."""
    chunks = _create_ancillary_chunks(image.color_space, image.metadata)
    if len(image.frames) > 1:
        return _insert_chunks(save_with_pillow(image, "PNG"), chunks)
    frame = image.frames[0]
    return encode_frame(convert_dtype(frame, np.uint16) if frame.dtype.kind == "f" else frame, chunks)


def encode_frame(frame: np.ndarray, chunks: Iterable[Chunk] = ()) -> bytes:
    """Encode a uint8 or uint16 frame with 1 to 4 channels as PNG, with the given ancillary chunks."""
    is_gray_with_alpha = get_channel_count(frame) == 2
    stored = frame
    if is_gray_with_alpha:
        # OpenCV cannot encode this color type. PNG filters bytes, so a type with the same pixel size is equivalent.
        big_endian = np.ascontiguousarray(frame, frame.dtype.newbyteorder(">"))
        stored = big_endian.view(">u2").astype(np.uint16)[..., 0] if frame.itemsize == 1 else big_endian.view(np.uint8)
    if get_channel_count(stored) > 2:
        stored = cv2.cvtColor(stored, cv2.COLOR_RGB2BGR if stored.shape[2] == 3 else cv2.COLOR_RGBA2BGRA)
    data = cv2.imencode(".png", stored)[1].data
    if is_gray_with_alpha:
        header = struct.pack(">IIBB3x", frame.shape[1], frame.shape[0], 8 * frame.itemsize, _GRAY_WITH_ALPHA)
        data[len(_SIGNATURE) : _HEADER_END] = _pack_chunk(b"IHDR", header)
    return _insert_chunks(data, chunks)


def _is_safe_to_copy(name: bytes, data: bytes) -> bool:
    """Apply the PNG rule for editors to an ancillary chunk that is not rebuilt from `Metadata`."""
    is_rebuilt = name == b"eXIf" or (name == b"pHYs" and data.endswith(_UNIT_METER))
    return name == b"tIME" or (name[:1].islower() and name[3:].islower() and not is_rebuilt)


def _create_ancillary_chunks(color_space: ColorSpace, metadata: Metadata) -> list[Chunk]:
    chunks = list(color_space.png_chunks.items())
    if color_space.cicp and b"cICP" not in color_space.png_chunks:
        chunks.append((b"cICP", bytes([*color_space.cicp, 0, 1])))
    if color_space.icc_profile:
        chunks.append((b"iCCP", b"ICC Profile\0\0" + zlib.compress(color_space.icc_profile)))
    if metadata.dpi:
        chunks.append((b"pHYs", struct.pack(">IIB", *(round(dpi / _METERS_PER_INCH) for dpi in metadata.dpi), 1)))
    if metadata.exif:
        chunks.append((b"eXIf", metadata.exif))
    if metadata.xmp:
        chunks.append((b"iTXt", _XMP_KEYWORD + bytes(5) + metadata.xmp))
    if metadata.iptc:
        chunks.append(_encode_raw_profile("iptc", pack_iptc_resource(metadata.iptc)))
    chunks += [_encode_comment(comment.rstrip(b"\0")) for comment in metadata.comments]
    return chunks + [(block.key, block.data) for block in metadata.native_blocks]


def _encode_comment(comment: bytes) -> Chunk:
    is_utf8 = not comment.isascii() and comment.decode(errors="ignore").encode() == comment
    return (b"iTXt", b"Comment" + bytes(5) + comment) if is_utf8 else (b"tEXt", b"Comment\0" + comment)


def _encode_raw_profile(name: str, data: bytes) -> Chunk:
    """Store `data` by the convention of ImageMagick and ExifTool: its name, its length and hexadecimal lines."""
    hexadecimal = data.hex("\n", -36)
    text = f"\n{name}\n{len(data):8}\n{hexadecimal}\n"
    return b"zTXt", f"Raw profile type {name}\0\0".encode() + zlib.compress(text.encode())


def _decode_raw_profile(text: str) -> bytes:
    return bytes.fromhex("".join(text.split("\n")[3:]))


def _insert_chunks(data: bytes | memoryview, chunks: Iterable[Chunk]) -> bytes:
    view = memoryview(data)
    return b"".join([view[:_HEADER_END], *(_pack_chunk(*chunk) for chunk in chunks), view[_HEADER_END:]])


def _pack_chunk(name: bytes, data: bytes) -> bytes:
    return struct.pack(">I4s", len(data), name) + data + zlib.crc32(data, zlib.crc32(name)).to_bytes(4)
