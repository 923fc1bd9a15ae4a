"""The static metadata of HDR10: the mastering display (SMPTE ST 2086) and the content light level."""

import struct
from dataclasses import dataclass
from fractions import Fraction

import av

_MASTERING_DISPLAY = struct.Struct("20i2i")
"""`AVMasteringDisplayMetadata`: rationals for red, green, blue and white x and y, min and max luminance; two flags."""
_CONTENT_LIGHT_LEVEL = struct.Struct("2I")
_CHROMATICITY_UNIT, _LUMINANCE_UNIT = 50_000, 10_000
_PARAMETER_NAMES = {
    "libx265": ("x265-params", "master-display", "max-cll"),
    "libx264": ("x264-params", "mastering-display", "cll"),
    "libsvtav1": ("svtav1-params", "mastering-display", "content-light"),
}
"""For each encoder that can store the metadata: its option that takes parameters, and the two parameters."""


@dataclass(frozen=True)
class HdrMetadata:
    """Either part may be absent."""

    mastering_display: tuple[Fraction, ...] | None
    """x and y of green, blue, red and the white point, then the maximum and minimum luminance in cd/m²."""
    light_level: tuple[int, int] | None
    """MaxCLL and MaxFALL in cd/m²."""

    def format_encoder_options(self, encoder: str) -> dict[str, str] | None:
        """Return the options that make `encoder` store the metadata, or `None` if it has none."""
        if encoder not in _PARAMETER_NAMES:
            return None
        option, display_name, light_name = _PARAMETER_NAMES[encoder]
        parameters = []
        if self.mastering_display:
            units = [_CHROMATICITY_UNIT] * 8 + [_LUMINANCE_UNIT] * 2
            values = [
                f"{float(value):.5f}" if encoder == "libsvtav1" else round(value * unit)
                for value, unit in zip(self.mastering_display, units, strict=True)
            ]
            parameters.append(display_name + "=G({},{})B({},{})R({},{})WP({},{})L({},{})".format(*values))
        if self.light_level:
            parameters.append(f"{light_name}={self.light_level[0]},{self.light_level[1]}")
        return {option: ":".join(parameters)}


def read_hdr_metadata(frame: av.VideoFrame, stream: av.VideoStream) -> HdrMetadata | None:
    """Return the metadata in the bitstream of `frame`, or else in the container."""

    def read_side_data(name: str) -> bytes:
        in_container = {str(key): data for key, data in stream.cctx.coded_side_data.items()}
        return bytes(frame.side_data.get(name.upper()) or in_container.get(name, b""))

    display = light_level = None
    if data := read_side_data("mastering_display_metadata"):
        *terms, has_primaries, has_luminance = _MASTERING_DISPLAY.unpack_from(data)
        if has_primaries and has_luminance and all(terms[1::2]):
            values = list(map(Fraction, terms[::2], terms[1::2]))
            display = (*values[2:6], *values[:2], *values[6:8], values[9], values[8])
    if data := read_side_data("content_light_level"):
        light_level = _CONTENT_LIGHT_LEVEL.unpack_from(data)
    return HdrMetadata(display, light_level) if display or light_level else None
