"""Decoders of formats for which Pillow omits one detail."""

import re
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from sdk.errors import InputError
from sdk.image_io.arrays import cast_to_uint16
from sdk.image_io.metadata.blocks import Metadata
from sdk.image_io.metadata.photoshop import parse_resources
from sdk.image_io.pillow import PillowDecoder

_PSD_HEADER_SIZE = 26
_FITS_CARD_SIZE = 80


class UncompressedColorDecoder(PillowDecoder):
    """Decodes PPM and SGI. Pillow truncates their 16-bit samples, so FFmpeg decodes those."""

    @property
    def bit_depth(self) -> int:
        if self.image.format == "SGI":
            return 8 * self.data[3]
        image: Any = self.image
        has_max_value = image.mode == "RGB" and image.tile and isinstance(image.tile[0].args, tuple)
        return max(image.tile[0].args[-1].bit_length(), 8) if has_max_value else super().bit_depth

    def decode_pixels(self) -> np.ndarray:
        pixel_format = {"L": "gray16le", "RGB": "rgb48le", "RGBA": "rgba64le"}.get(self.image.mode)
        if self.bit_depth == 8 or pixel_format is None:
            return super().decode_pixels()
        import av

        decoder: Any = av.CodecContext.create(str(self.image.format).lower(), "r")
        return decoder.decode(av.Packet(self.data))[0].to_ndarray(format=pixel_format)


class PsdDecoder(PillowDecoder):
    """Decodes the composite image of a Photoshop document."""

    def read_metadata(self) -> Metadata:
        # The resources follow the color mode data; both sections start with their length.
        start = _PSD_HEADER_SIZE + 4 + struct.unpack_from(">I", self.data, _PSD_HEADER_SIZE)[0] + 4
        metadata = parse_resources(self.data[start : start + struct.unpack_from(">I", self.data, start - 4)[0]])
        has_layers = getattr(self.image, "n_frames", 0) > 1
        return replace(metadata, photoshop_resources=None, omitted_labels=("layers",) if has_layers else ())


class FitsDecoder(PillowDecoder):
    """Decodes FITS. Pillow reads signed samples as unsigned, ignores BZERO, and reads only the first plane."""

    def _read_number(self, keyword: bytes, default: float) -> float:
        image: Any = self.image
        cards = re.findall(rb".{%d}" % _FITS_CARD_SIZE, self.data[: image.tile[0].offset], re.DOTALL)
        values = [card[10:].partition(b"/")[0] for card in cards if card[:8].rstrip() == keyword]
        return float(values[-1]) if values else default

    def decode_pixels(self) -> np.ndarray:
        plane_count, scale = self._read_number(b"NAXIS3", 1), self._read_number(b"BSCALE", 1)
        offset = self._read_number(b"BZERO", 0)
        if (plane_count, scale) != (1, 1) or (offset and self.image.mode != "I;16"):
            raise InputError(
                f"{self.path} has NAXIS3={plane_count:g}, BSCALE={scale:g} and BZERO={offset:g}, expected one plane "
                "of unscaled values. Convert it to TIFF."
            )
        pixels = super().decode_pixels()
        return cast_to_uint16(pixels.view(np.int16) + np.int32(offset)) if self.image.mode == "I;16" else pixels
