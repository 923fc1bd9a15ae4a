"""Reading image files. The format is identified from the content, not from the suffix."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import cv2
import numpy as np
from PIL import Image, UnidentifiedImageError

from sdk.errors import InputError, NotFoundError, SRError
from sdk.image_io.arrays import convert_dtype, expand_gray, split_alpha
from sdk.image_io.color import convert_to_srgb
from sdk.image_io.formats import OUTPUT_SUFFIXES
from sdk.image_io.image import DecodedFrame, DecodedImage, ImageDecoder, validate_pixel_count
from sdk.image_io.metadata.exif import has_adobe_rgb_marker, is_valid_exif
from sdk.utils.validation import MAX_PIXELS

_DECODERS = {
    "AVIF": "avif:AvifDecoder",
    "FITS": "other_decoders:FitsDecoder",
    "GIF": "gif:GifDecoder",
    "JPEG": "jpeg:JpegDecoder",
    "JPEG2000": "jpeg2000:Jpeg2000Decoder",
    "MPO": "jpeg:JpegDecoder",
    "PNG": "png:PngDecoder",
    "PPM": "other_decoders:UncompressedColorDecoder",
    "PSD": "other_decoders:PsdDecoder",
    "SGI": "other_decoders:UncompressedColorDecoder",
    "WEBP": "webp:WebpDecoder",
}
"""The decoder for each Pillow format that needs more than `PillowDecoder`. It is imported on first use."""
_EXCLUDED_PILLOW_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF", "IPTC")
"""Pillow only identifies these or passes them to an external renderer, such as Ghostscript."""
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx")
_SIGNATURE_SIZE = 64
_UNAMBIGUOUS_FORMATS = ("JPEG", "PNG", "GIF", "WEBP", "AVIF")
_DECODER_ERRORS = (
    *(OSError, SyntaxError, ValueError, EOFError, LookupError, RuntimeError, TypeError, ArithmeticError),
    *(struct.error, zlib.error, cv2.error),
)


@dataclass(frozen=True)
class ImageHeader:
    """What is known of an image file without decoding it."""

    size: tuple[int, int]
    """The height and width of the first frame in display orientation."""
    is_lossy: bool


@cache
def list_input_suffixes() -> frozenset[str]:
    """Return the suffixes of all formats that can be read."""
    formats = {"MPO", *_list_pillow_formats()}
    pillow_suffixes = (suffix for suffix, name in Image.registered_extensions().items() if name in formats)
    return frozenset([*OUTPUT_SUFFIXES, *pillow_suffixes])


def has_image_signature(path: Path) -> bool:
    """Return whether a file starts as a JPEG, PNG, GIF, WebP, AVIF or HEIC file does.

    Other signatures are too short to rely on. Camera raw files share that of TIFF.
    """
    signature = _read_signature(path)
    Image.init()
    accept_functions = (Image.OPEN[name][1] for name in _UNAMBIGUOUS_FORMATS if name in Image.OPEN)
    return _is_heic(signature) or any(accept and accept(signature) is True for accept in accept_functions)


def read_header(path: Path) -> ImageHeader:
    """Return the size and the kind of compression of an image file. Raises as `read_image` does."""
    with _open_decoder(path) as decoder:
        return ImageHeader(decoder.size, decoder.is_lossy)


def read_image(path: Path) -> DecodedImage:
    """Decode all frames of an image file at full bit depth, in display orientation, without color conversion.

    Pages that differ in color model or ICC profile are converted to sRGB.

    Raises:
        NotFoundError: `path` is not a file.
        InputError: The file is not a supported image, is corrupt, or exceeds the size limit.
    """
    with _open_decoder(path) as decoder:
        is_lossy = decoder.is_lossy
        frames, pixel_count = [], 0
        for frame in decoder.decode_frames():
            frames.append(frame)
            pixel_count += frame.pixels.shape[0] * frame.pixels.shape[1]
            validate_pixel_count(pixel_count, path)
        color_space, metadata, loop_count = decoder.read_color_space(), decoder.read_metadata(), decoder.loop_count
        if len({(frame.is_cmyk, frame.icc_profile) for frame in frames}) > 1:
            frames = [_convert_page_to_srgb(frame) for frame in frames]
        if metadata.exif and not is_valid_exif(metadata.exif):
            metadata = replace(metadata, exif=None, omitted_labels=(*metadata.omitted_labels, "corrupt EXIF"))
        first, is_animated = frames[0], len(frames) > 1 and frames[0].duration_ms is not None
        is_untagged = not (first.icc_profile or color_space.cicp or color_space.png_chunks or first.is_cmyk)
        is_adobe_rgb = is_untagged and metadata.exif is not None and has_adobe_rgb_marker(metadata.exif)
    arrays = [frame.pixels for frame in frames]
    return DecodedImage(
        frames=_unify_channels(arrays) if is_animated else arrays,
        is_cmyk=first.is_cmyk,
        is_lossy=is_lossy,
        bit_depth=max(frame.bit_depth for frame in frames),
        durations_ms=[frame.duration_ms or 0.0 for frame in frames] if is_animated else [],
        loop_count=loop_count,
        color_space=replace(color_space, icc_profile=first.icc_profile, is_adobe_rgb=is_adobe_rgb),
        metadata=metadata,
    )


def read_rgb(path: Path) -> np.ndarray:
    """Return the first frame of an image file as H×W×3 uint8, composited over white. Raises as `read_image` does."""
    with _open_decoder(path) as decoder:
        frame = next(decoder.decode_frames())
        pixels = _convert_page_to_srgb(frame).pixels if frame.is_cmyk else frame.pixels
    pixels = expand_gray(convert_dtype(pixels, np.uint8))
    if split_alpha(pixels)[1] is None:
        return np.array(pixels, order="C")
    foreground = Image.fromarray(np.ascontiguousarray(pixels))
    return np.array(Image.alpha_composite(Image.new("RGBA", foreground.size, "white"), foreground).convert("RGB"))


@contextmanager
def _open_decoder(path: Path) -> Iterator[ImageDecoder]:
    """Open `path`, and translate the errors of every codec library in the block to `InputError`."""
    if not path.is_file():
        raise NotFoundError(f"{path} does not exist or is not a regular file. Check the path.")
    try:
        with closing(_create_decoder(path)) as decoder:
            yield decoder
    except (SRError, PermissionError):
        raise
    except UnidentifiedImageError as error:
        raise InputError(
            f"{path} is not an image in a supported format, or its header is corrupt. Convert it to PNG or TIFF."
        ) from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{path} exceeds the limit of {MAX_PIXELS // 10**6} megapixels. Split it.") from error
    except ModuleNotFoundError as error:
        raise InputError(f"Reading {path} requires the module {error.name}. Reinstall sr-sdk.") from error
    except _DECODER_ERRORS as error:
        reason = str(error).strip()
        raise InputError(f"{path} is corrupt or truncated ({reason}). Copy or export it again.") from error


def _create_decoder(path: Path) -> ImageDecoder:
    signature = _read_signature(path)
    if signature.startswith(_TIFF_SIGNATURES):
        return resolve_name("sdk.image_io.tiff:TiffDecoder")(path)
    if _is_heic(signature):
        return resolve_name("sdk.image_io.heic:HeicDecoder")(path)
    image = Image.open(path, formats=_list_pillow_formats())
    decoder_name = _DECODERS.get(str(image.format), "pillow:PillowDecoder")
    return resolve_name(f"sdk.image_io.{decoder_name}")(path, image)


@cache
def _list_pillow_formats() -> tuple[str, ...]:
    """Return the formats in Pillow's order, in which those without a signature are tried last."""
    Image.preinit()
    Image.init()
    return tuple(name for name in Image.ID if name not in _EXCLUDED_PILLOW_FORMATS)


def _read_signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_SIGNATURE_SIZE)


def _is_heic(signature: bytes) -> bool:
    brands = signature[8 : int.from_bytes(signature[:4])]
    return signature[4:8] == b"ftyp" and b"avif" not in brands and any(brand in brands for brand in _HEIC_BRANDS)


def _convert_page_to_srgb(frame: DecodedFrame) -> DecodedFrame:
    pixels = convert_to_srgb(frame.pixels, frame.icc_profile, is_cmyk=frame.is_cmyk)
    return replace(frame, pixels=pixels, is_cmyk=False, icc_profile=None)


def _unify_channels(frames: list[np.ndarray]) -> list[np.ndarray]:
    if len({frame.shape for frame in frames}) == 1:
        return frames
    return [np.asarray(Image.fromarray(frame).convert("RGBA")) for frame in frames]
