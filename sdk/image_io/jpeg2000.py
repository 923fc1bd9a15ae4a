"""JPEG 2000. Pillow truncates color to 8 bits and drops the ICC profile, so imagecodecs supplies both."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sdk.image_io.arrays import cast_to_uint16, convert_dtype, is_gray, rescale_values
from sdk.image_io.formats import ImageFormat
from sdk.image_io.image import DecodedImage
from sdk.image_io.metadata.blocks import Metadata
from sdk.image_io.pillow import PillowDecoder


class Jpeg2000Decoder(PillowDecoder):
    """Decodes JP2 files and bare codestreams."""

    @cached_property
    def _codestream_info(self) -> dict[str, Any]:
        import imagecodecs

        return imagecodecs.jpeg2k_info(self.data)

    @property
    def is_lossy(self) -> bool:
        return not self._codestream_info["reversible"]

    @property
    def bit_depth(self) -> int:
        return max(self._codestream_info["bitspersample"], 8)

    @property
    def icc_profile(self) -> bytes | None:
        return self._codestream_info["iccprofile"]

    def decode_pixels(self) -> np.ndarray:
        if self.bit_depth == 8:
            return super().decode_pixels()
        import imagecodecs

        values = cast_to_uint16(imagecodecs.jpeg2k_decode(self.data, planar=False, applyicc=False))
        return rescale_values(values, 2 ** min(self.bit_depth, 16) - 1, 65535)

    def read_metadata(self) -> Metadata:
        return replace(super().read_metadata(), comments=())  # The comment marker names the encoder.


def encode_jpeg2000(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode `image` as a lossless JP2 file."""
    import imagecodecs

    frame = image.frames[0]
    return bytes(
        imagecodecs.jpeg2k_encode(
            convert_dtype(frame, np.uint16) if frame.dtype.kind == "f" else frame,
            codecformat="jp2",
            colorspace="gray" if is_gray(frame) else "srgb",
            planar=False,
            reversible=True,
            iccprofile=image.color_space.icc_profile,
        )
    )
