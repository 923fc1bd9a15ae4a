"""PIL images."""

from dataclasses import dataclass, replace
from typing import Any

from PIL import Image

from engines.device_array import Array
from sdk.adapters.array import ArrayAdapter
from sdk.errors import InputError
from sdk.image_io.color import convert_to_srgb
from sdk.image_io.pillow import decode_pillow_frame
from sdk.pixel_formats.array import ArrayFormat
from sdk.utils.validation import validate_image_size

_COPIED_INFO_KEYS = ("icc_profile", "exif", "xmp", "comment", "gamma", "dpi")


@dataclass(frozen=True)
class PillowAdapter:
    """The `ImageAdapter` for a PIL image. Its output has the color profile and metadata of the input."""

    pixels: ArrayAdapter
    info: dict[Any, Any]

    @classmethod
    def from_image(cls, image: Image.Image) -> "PillowAdapter":
        """Decode `image` as gray or RGB. CMYK and Lab are converted to sRGB, so their profile is dropped."""
        validate_image_size(image.height, image.width)
        try:
            array = decode_pillow_frame(image)
        except OSError as error:
            raise InputError(f"The PIL image cannot be decoded ({error}). Its file is corrupt or truncated.") from error
        info = {key: image.info[key] for key in _COPIED_INFO_KEYS if key in image.info}
        icc_profile = info.pop("icc_profile", None) if image.mode in ("CMYK", "LAB") else None
        if image.mode == "CMYK":
            array = convert_to_srgb(array, icc_profile, is_cmyk=True)
        return cls(ArrayAdapter(array), info)

    @property
    def format(self) -> ArrayFormat:
        return self.pixels.format

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.size

    @property
    def planes(self) -> dict[str, Array]:
        return self.pixels.planes

    def allocate_output(self, size: tuple[int, int]) -> "PillowAdapter":
        return replace(self, pixels=self.pixels.allocate_output(size))

    def copy(self) -> "PillowAdapter":
        return self  # Decoding made a copy.

    def unwrap(self) -> Image.Image:
        image = Image.fromarray(self.pixels.array)
        image.info.update(self.info)
        return image
