"""The output formats and what each can store."""

from dataclasses import dataclass
from pathlib import Path

from sdk.errors import OptionError


@dataclass(frozen=True)
class ImageFormat:
    """The capabilities of an output format."""

    name: str
    suffixes: tuple[str, ...]
    encoder: str
    """The import path of a function `(image, image_format, quality) -> bytes`."""
    max_side_length: int = 2**31 - 1
    max_bit_depth: int = 8
    supports_gray: bool = True
    supports_rgb: bool = True
    supports_alpha: bool = True
    supports_cmyk: bool = False
    supports_animation: bool = False
    supports_pages: bool = False
    supports_icc: bool = False
    supports_cicp: bool = False
    metadata_fields: tuple[str, ...] = ()
    """The fields of `Metadata` that the encoder writes."""


_PILLOW_ENCODER = "sdk.image_io.pillow:encode_with_pillow"

PNG = ImageFormat(
    "PNG",
    (".png", ".apng"),
    "sdk.image_io.png:encode_png",
    max_side_length=1_000_000,
    max_bit_depth=16,
    supports_animation=True,
    supports_icc=True,
    supports_cicp=True,
    metadata_fields=("exif", "xmp", "iptc", "comments"),
)
JPEG = ImageFormat(
    "JPEG",
    (".jpg", ".jpeg", ".jpe", ".jfif"),
    "sdk.image_io.jpeg:encode_jpeg",
    max_side_length=65500,
    supports_alpha=False,
    supports_cmyk=True,
    supports_icc=True,
    metadata_fields=("exif", "xmp", "iptc", "photoshop_resources", "comments"),
)
WEBP = ImageFormat(
    "WebP",
    (".webp",),
    "sdk.image_io.webp:encode_webp",
    max_side_length=16383,
    supports_gray=False,
    supports_animation=True,
    supports_icc=True,
    metadata_fields=("exif", "xmp"),
)
TIFF = ImageFormat(
    "TIFF",
    (".tif", ".tiff"),
    "sdk.image_io.tiff:encode_tiff",
    max_bit_depth=32,
    supports_cmyk=True,
    supports_pages=True,
    supports_icc=True,
    metadata_fields=("exif", "xmp", "iptc", "photoshop_resources"),
)
AVIF = ImageFormat(
    "AVIF",
    (".avif", ".avifs"),
    "sdk.image_io.avif:encode_avif",
    max_side_length=16384,
    max_bit_depth=12,
    supports_animation=True,
    supports_icc=True,
    supports_cicp=True,
    metadata_fields=("exif", "xmp"),
)
HEIC = ImageFormat(
    "HEIC",
    (".heic", ".heif", ".hif"),
    "sdk.image_io.heic:encode_heic",
    max_side_length=16384,
    max_bit_depth=12,
    supports_pages=True,
    supports_icc=True,
    supports_cicp=True,
    metadata_fields=("exif", "xmp"),
)
GIF = ImageFormat(
    "GIF",
    (".gif",),
    "sdk.image_io.gif:encode_gif",
    max_side_length=65535,
    supports_animation=True,
    metadata_fields=("comments",),
)
OUTPUT_FORMATS = (
    PNG,
    JPEG,
    WEBP,
    TIFF,
    AVIF,
    HEIC,
    GIF,
    ImageFormat("BMP", (".bmp",), _PILLOW_ENCODER, supports_alpha=False),
    ImageFormat("JPEG 2000", (".jp2",), "sdk.image_io.jpeg2000:encode_jpeg2000", max_bit_depth=16, supports_icc=True),
    ImageFormat("TGA", (".tga",), _PILLOW_ENCODER, max_side_length=65535),
    ImageFormat(
        "PPM", (".ppm",), "sdk.image_io.pnm:encode_pnm", max_bit_depth=16, supports_gray=False, supports_alpha=False
    ),
    ImageFormat(
        "PGM", (".pgm",), "sdk.image_io.pnm:encode_pnm", max_bit_depth=16, supports_rgb=False, supports_alpha=False
    ),
)
OUTPUT_SUFFIXES = {suffix: image_format for image_format in OUTPUT_FORMATS for suffix in image_format.suffixes}


def get_image_format(path: Path) -> ImageFormat:
    """Return the output format for the suffix of `path`."""
    if path.suffix.lower() not in OUTPUT_SUFFIXES:
        raise OptionError(
            f"Cannot write an image to {path}: the suffix is {path.suffix!r}, "
            f"expected one of {', '.join(OUTPUT_SUFFIXES)}."
        )
    return OUTPUT_SUFFIXES[path.suffix.lower()]
