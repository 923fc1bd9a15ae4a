"""Decoding and encoding through Pillow. Modules for single formats add what Pillow omits."""

import io
from collections.abc import Iterator
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image

from sdk.image_io.arrays import apply_orientation, cast_to_uint16, convert_dtype, is_transposed
from sdk.image_io.formats import ImageFormat
from sdk.image_io.image import DecodedFrame, DecodedImage, ImageDecoder
from sdk.image_io.metadata.blocks import Metadata
from sdk.image_io.metadata.exif import strip_exif_prefix
from sdk.utils.validation import validate_image_size

DEFAULT_QUALITY = 95

_INTEGER_MODES = ("I", "I;16", "I;16L", "I;16B", "I;16N")
_ANIMATED_FORMATS = ("GIF", "PNG", "WEBP", "AVIF", "FLI")
_MULTI_PAGE_FORMATS = ("DCX", "IM", "SPIDER")
"""In the other formats, further frames are layers, previews or depth maps."""
_LOSSY_FORMATS = ("JPEG", "MPO", "PCD")
_BLOCK_COMPRESSION_CODEC = "bcn"


def to_array(image: Image.Image) -> np.ndarray:
    """Return `image` as gray or RGB, with an alpha channel if it has transparency in any form."""
    if image.mode in _INTEGER_MODES:
        return cast_to_uint16(np.asarray(image))
    if image.mode == "F":
        return np.asarray(image)
    color_mode = "L" if image.mode in ("1", "L", "LA", "La") else "RGB"
    mode = color_mode + "A" * image.has_transparency_data
    return np.asarray(image if image.mode == mode else image.convert(mode))


def decode_pillow_frame(image: Image.Image) -> np.ndarray:
    """Like `to_array`, but keep CMYK."""
    return np.asarray(image) if image.mode == "CMYK" else to_array(image)


class PillowDecoder(ImageDecoder):
    """Decodes any format that Pillow reads."""

    def __init__(self, path: Path, image: Image.Image) -> None:
        super().__init__(path)
        self.image = image
        self.info: dict[Any, Any] = dict(image.info)  # Seeking replaces `image.info`.

    @cached_property
    def orientation(self) -> int:
        """The EXIF orientation. A corrupt EXIF block counts as upright."""
        try:
            return int(self.image.getexif().get(ExifTags.Base.Orientation, 1))
        except (SyntaxError, ValueError, TypeError):
            return 1

    @property
    def stored_size(self) -> tuple[int, int]:
        """The height and width before the orientation is applied."""
        return self.image.height, self.image.width

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.stored_size
        return (width, height) if is_transposed(self.orientation) else (height, width)

    @property
    def is_lossy(self) -> bool:
        codecs = [tile[0] for tile in getattr(self.image, "tile", ())]
        return self.image.format in _LOSSY_FORMATS or _BLOCK_COMPRESSION_CODEC in codecs

    @property
    def loop_count(self) -> int:
        return self.info.get("loop", 0)

    @property
    def bit_depth(self) -> int:
        """Bits per sample in the file."""
        return 32 if self.image.mode == "F" else 16 if self.image.mode in _INTEGER_MODES else 8

    @property
    def is_animated(self) -> bool:
        """Whether the frames are an animation."""
        return self.image.format in _ANIMATED_FORMATS and getattr(self.image, "is_animated", False)

    @property
    def icc_profile(self) -> bytes | None:
        """The embedded profile. That of a Lab image does not describe the decoded sRGB pixels."""
        return None if self.image.mode == "LAB" else self.info.get("icc_profile") or None

    def decode_pixels(self) -> np.ndarray:
        """Return the current frame in stored orientation."""
        return decode_pillow_frame(self.image)

    def decode_frames(self) -> Iterator[DecodedFrame]:
        image = self.image
        validate_image_size(image.height, image.width, str(self.path))
        orientation, bit_depth, is_animated = self.orientation, self.bit_depth, self.is_animated
        has_frames = is_animated or image.format in _MULTI_PAGE_FORMATS
        # The default image of an APNG is a fallback for viewers without animation.
        for index in count(int(is_animated and self.info.get("default_image", False))) if has_frames else [0]:
            if index:
                if index >= getattr(image, "n_frames", 1):
                    return
                image.seek(index)
                validate_image_size(image.height, image.width, str(self.path))
            pixels = apply_orientation(self.decode_pixels(), orientation)
            duration_ms = float(image.info.get("duration", 0)) if is_animated else None
            yield DecodedFrame(pixels, bit_depth, image.mode == "CMYK", self.icc_profile, duration_ms)

    def read_metadata(self) -> Metadata:
        info = self.image.info | self.info
        xmp, dpi, comment = info.get("xmp"), info.get("dpi"), info.get("comment")
        horizontal, vertical = map(float, dpi) if dpi and min(dpi) > 1 else (0, 0)
        if is_transposed(self.orientation):
            horizontal, vertical = vertical, horizontal
        return Metadata(
            exif=strip_exif_prefix(info.get("exif")),
            xmp=xmp if isinstance(xmp, bytes) else None,
            comments=(comment,) if comment and isinstance(comment, bytes) else (),
            dpi=(horizontal, vertical) if horizontal else None,
        )

    def close(self) -> None:
        self.image.close()


def save_with_pillow(image: DecodedImage, format_name: str, **options: Any) -> bytes:
    """Encode the frames at 8 bits with Pillow's encoder `format_name`. `options` override the animation options."""
    arrays = (np.ascontiguousarray(convert_dtype(frame, np.uint8)) for frame in image.frames)
    first, *remaining = (
        Image.frombuffer("CMYK", array.shape[1::-1], array) if image.is_cmyk else Image.fromarray(array)
        for array in arrays
    )
    if remaining:
        durations = [round(duration) for duration in image.durations_ms]
        animation = {"save_all": True, "append_images": remaining, "duration": durations, "loop": image.loop_count}
        options = animation | options
    buffer = io.BytesIO()
    first.save(buffer, format_name, **{name: value for name, value in options.items() if value is not None})
    return buffer.getvalue()


def encode_with_pillow(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode a format that has no options and stores no metadata other than the resolution."""
    return save_with_pillow(image, image_format.name, dpi=image.metadata.dpi)
