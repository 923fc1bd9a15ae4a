"""AVIF. Pillow codes 8 bits only and writes no CICP codes, so imagecodecs handles the other still images."""

import os
import struct
from functools import cached_property
from typing import Any

import numpy as np
from PIL import ExifTags

from sdk.image_io import heic
from sdk.image_io.arrays import get_max_value, is_gray, rescale_values
from sdk.image_io.color import SRGB_CICP, ColorSpace
from sdk.image_io.formats import ImageFormat
from sdk.image_io.image import DecodedImage
from sdk.image_io.isobmff import add_metadata_items, read_item_properties
from sdk.image_io.metadata.blocks import Metadata
from sdk.image_io.metadata.exif import parse_exif, serialize_exif
from sdk.image_io.pillow import DEFAULT_QUALITY, PillowDecoder, save_with_pillow

_HIGH_BIT_DEPTH_FLAG, _TWELVE_BIT_FLAG = 0x40, 0x20
_ENCODER_SPEED = 8


class AvifDecoder(PillowDecoder):
    """Decodes AVIF. Pillow reports the container's rotation as the EXIF orientation."""

    @cached_property
    def _properties(self) -> dict[bytes, bytes]:
        return read_item_properties(self.data)

    @cached_property
    def _container_info(self) -> dict[str, Any]:
        return heic.open_container(self.data).info if self._properties else {}

    @cached_property
    def _crop(self) -> tuple[slice, slice]:
        """The rows and columns of the clean aperture, which libavif leaves to its caller."""
        height, width = self.image.height, self.image.width
        if b"clap" not in self._properties:
            return slice(0, height), slice(0, width)
        fractions = struct.unpack(">IIIIiIiI", self._properties[b"clap"])
        crop_width, crop_height, center_x, center_y = (fractions[i] / max(fractions[i + 1], 1) for i in range(0, 8, 2))
        top, left = round((height - crop_height) / 2 + center_y), round((width - crop_width) / 2 + center_x)
        rows, columns = slice(top, top + round(crop_height)), slice(left, left + round(crop_width))
        if not (0 <= top < rows.stop <= height and 0 <= left < columns.stop <= width):
            raise ValueError("its clean aperture lies outside the image")
        return rows, columns

    @property
    def stored_size(self) -> tuple[int, int]:
        rows, columns = self._crop
        return rows.stop - rows.start, columns.stop - columns.start

    @property
    def bit_depth(self) -> int:
        flags = int.from_bytes(self._properties.get(b"av1C", b"")[2:3])
        return 12 if flags & _TWELVE_BIT_FLAG else 10 if flags & _HIGH_BIT_DEPTH_FLAG else 8

    @property
    def is_lossy(self) -> bool:
        import imagecodecs

        return imagecodecs.avif_info(self.data)["matrix"] not in heic.LOSSLESS_MATRICES

    def decode_pixels(self) -> np.ndarray:
        if self.bit_depth == 8 or self.is_animated:
            return super().decode_pixels()[self._crop]
        import imagecodecs

        return rescale_values(imagecodecs.avif_decode(self.data)[self._crop], 2**self.bit_depth - 1, 65535)

    def read_color_space(self) -> ColorSpace:
        return heic.get_color_space(self._container_info)

    def read_metadata(self) -> Metadata:
        # Pillow rewrites EXIF, and loses non-ASCII text, when the container's rotation differs from it.
        return heic.get_metadata(self._container_info) if self._container_info else super().read_metadata()


def encode_avif(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode `image` as AVIF without chroma subsampling. An animation has 8 bits."""
    quality, frame, color_space = quality or DEFAULT_QUALITY, image.frames[0], image.color_space
    if len(image.frames) > 1:
        return _encode_animation(image, quality)
    import imagecodecs

    bit_depth = heic.get_output_bit_depth(image)
    primaries, transfer = color_space.cicp or SRGB_CICP
    data = imagecodecs.avif_encode(
        frame if bit_depth == 8 else rescale_values(frame, get_max_value(frame.dtype), 2**bit_depth - 1),
        quality,
        speed=_ENCODER_SPEED,
        bitspersample=bit_depth,
        pixelformat="yuv400" if is_gray(frame) else "yuv444",
        primaries=primaries,
        transfer=transfer,
        matrix=None if quality == 100 else heic.BT601_MATRIX,
        iccprofile=color_space.icc_profile,
        numthreads=os.cpu_count(),
    )
    return add_metadata_items(bytes(data), image.metadata.exif, image.metadata.xmp)


def _encode_animation(image: DecodedImage, quality: int) -> bytes:
    exif = image.metadata.exif
    if exif:  # Pillow copies EXIF unchanged only if it has no orientation.
        byte_order, fields = parse_exif(exif)
        exif = serialize_exif(byte_order, fields) if fields.pop(ExifTags.Base.Orientation, None) else exif
    return save_with_pillow(
        image,
        "AVIF",
        quality=quality,
        speed=_ENCODER_SPEED,
        subsampling="4:0:0" if image.frames[0].ndim == 2 else "4:4:4",
        icc_profile=image.color_space.icc_profile,
        exif=exif,
        xmp=image.metadata.xmp,
    )
