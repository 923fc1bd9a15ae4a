"""HEIC, through pillow-heif. Its container parser also serves AVIF."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from sdk.image_io.arrays import convert_dtype, get_channel_count, rescale_values, unpremultiply_alpha
from sdk.image_io.color import SRGB_CICP, ColorSpace
from sdk.image_io.formats import HEIC, ImageFormat
from sdk.image_io.image import DecodedFrame, DecodedImage, ImageDecoder
from sdk.image_io.metadata.blocks import Metadata, NativeBlock
from sdk.image_io.metadata.exif import EXIF_PREFIX, strip_exif_prefix
from sdk.image_io.pillow import DEFAULT_QUALITY
from sdk.utils.validation import validate_image_size

BT601_MATRIX = 6
"""The ITU-T H.273 MatrixCoefficients code that outputs are encoded with."""
LOSSLESS_MATRICES = (0, 16, 17)
"""Identity, YCgCo-Re and YCgCo-Ro: the only codes that convert RGB without loss."""

_UNSPECIFIED = 2
_PROPERTY_LABELS = {
    "content_light_level": "content light level",
    "mastering_display_colour_volume": "mastering display",
    "ambient_viewing_environment": "ambient viewing environment",
    "pixel_aspect_ratio": "pixel aspect ratio",
}
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_GRID_TILE_SIZE = 1024
"""Hardware decoders are limited to video frame sizes, so large images are stored as a grid."""
_QUALITY_OFFSET = 25
"""On photos, libheif's quality 70 has about the error of JPEG's 95."""


def open_container(data: bytes) -> Any:
    """Parse a HEIF container without decoding it."""
    import pillow_heif

    return pillow_heif.open_heif(io.BytesIO(data), convert_hdr_to_8bit=False, hdr_to_16bit=False)


def get_color_space(info: dict[str, Any]) -> ColorSpace:
    """Return the CICP codes in pillow-heif's `info`, unless they mean sRGB."""
    nclx = info.get("nclx_profile", {})
    primaries, transfer = (
        default if nclx.get(key, _UNSPECIFIED) in (0, _UNSPECIFIED) else nclx[key]
        for key, default in zip(("color_primaries", "transfer_characteristics"), SRGB_CICP, strict=True)
    )
    return ColorSpace(cicp=None if (primaries, transfer) == SRGB_CICP else (primaries, transfer))


def get_metadata(info: dict[str, Any]) -> Metadata:
    """Return the metadata in pillow-heif's `info`."""
    properties = (
        NativeBlock(HEIC.name, label, key, info[key]) for key, label in _PROPERTY_LABELS.items() if key in info
    )
    has_auxiliary_images = info.get("depth_images") or info.get("aux")
    return Metadata(
        exif=strip_exif_prefix(info.get("exif")),
        xmp=info.get("xmp"),
        native_blocks=tuple(properties),
        omitted_labels=("auxiliary images (gain map, depth or mattes)",) if has_auxiliary_images else (),
    )


def get_output_bit_depth(image: DecodedImage) -> int:
    """Return 8, 10 or 12. Twelve bits are rarely supported, so only 12-bit inputs keep them."""
    return 8 if image.frames[0].dtype == np.uint8 else 12 if image.bit_depth == 12 else 10


class HeicDecoder(ImageDecoder):
    """Decodes HEIC. libheif applies the container's rotation and crop, which override EXIF."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._container = open_container(self.data)

    @property
    def size(self) -> tuple[int, int]:
        return self._container.size[::-1]

    @property
    def is_lossy(self) -> bool:
        return self._container.info.get("nclx_profile", {}).get("matrix_coefficients") not in LOSSLESS_MATRICES

    def decode_frames(self) -> Iterator[DecodedFrame]:
        for page in sorted(self._container, key=lambda page: not page.info["primary"]):
            width, height = page.size
            validate_image_size(height, width, str(self.path))
            pixels, bit_depth = np.asarray(page)[:, :width], page.info["bit_depth"]
            if bit_depth > 8:
                pixels = rescale_values(pixels, 2**bit_depth - 1, 65535)
            if page.premultiplied_alpha:
                pixels = unpremultiply_alpha(pixels)
            yield DecodedFrame(np.array(pixels), bit_depth, icc_profile=page.info.get("icc_profile"))

    def read_color_space(self) -> ColorSpace:
        return get_color_space(self._container.info)

    def read_metadata(self) -> Metadata:
        return get_metadata(self._container.info)

    def close(self) -> None:
        del self._container


def encode_heic(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode `image` as HEIC in 4:2:0, which phones decode."""
    import pillow_heif

    container, metadata = pillow_heif.HeifFile(), image.metadata
    primaries, transfer = image.color_space.cicp or SRGB_CICP
    for frame in image.frames:
        is_8_bit = frame.dtype == np.uint8
        pixels = np.ascontiguousarray(frame if is_8_bit else convert_dtype(frame, np.uint16))
        mode = _MODES[get_channel_count(frame)] + ("" if is_8_bit else ";16")
        page = container.add_frombytes(mode, frame.shape[1::-1], pixels.tobytes())
        page.info |= {block.key: block.data for block in metadata.native_blocks} | {
            "bit_depth": max(get_output_bit_depth(image), 8 if is_8_bit else 10),
            "icc_profile": image.color_space.icc_profile,
            "color_primaries": primaries,
            "transfer_characteristics": transfer,
            "matrix_coefficients": BT601_MATRIX,
            "full_range_flag": 1,
        }
    buffer = io.BytesIO()
    container.save(
        buffer,
        quality=max((quality or DEFAULT_QUALITY) - _QUALITY_OFFSET, 0),
        exif=metadata.exif and EXIF_PREFIX + metadata.exif,
        xmp=metadata.xmp,
        tile_size=_GRID_TILE_SIZE,
        enc_params={"preset": "veryfast"},
    )
    return buffer.getvalue()
