"""Color descriptions of image files, and conversion to sRGB for formats that cannot store them."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from sdk.errors import InputError
from sdk.image_io.arrays import get_max_value, is_gray, merge_alpha, split_alpha

_D65 = (0.3127, 0.3290)
_SRGB_CHROMATICITIES = (*_D65, 0.64, 0.33, 0.30, 0.60, 0.15, 0.06)
_CHROMATICITIES = {
    1: _SRGB_CHROMATICITIES,
    2: _SRGB_CHROMATICITIES,
    4: (0.310, 0.316, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),
    5: (*_D65, 0.64, 0.33, 0.29, 0.60, 0.15, 0.06),
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    7: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),
    9: (*_D65, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),
    11: (0.314, 0.351, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
    12: (*_D65, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),
}
"""The x and y of white, red, green and blue for each ITU-T H.273 ColourPrimaries code."""
_GAMMAS: Mapping[int, float | None] = {**dict.fromkeys([1, 2, 6, 7, 13, 14, 15]), 4: 2.2, 5: 2.8, 8: 1.0}
"""The decoding exponent for each SDR TransferCharacteristics code; `None` is displayed with the sRGB curve."""
SRGB_CICP = (1, 13)
_PNG_FIXED_POINT = 100_000


@dataclass(frozen=True)
class ColorSpace:
    """What a file declares about its colors. With no field set, the image is sRGB."""

    icc_profile: bytes | None = None
    cicp: tuple[int, int] | None = None
    """The ITU-T H.273 primaries and transfer codes of a PNG, AVIF or HEIC file."""
    png_chunks: Mapping[bytes, bytes] = field(default_factory=dict)
    """The color chunks of a PNG file other than iCCP."""
    is_adobe_rgb: bool = False
    """Whether EXIF marks the image as Adobe RGB, as cameras do in place of a profile."""

    @property
    def requires_cicp(self) -> bool:
        """Whether the colors, such as HDR, have no equivalent ICC profile."""
        return self.cicp is not None and (self.cicp[0] not in _CHROMATICITIES or self.cicp[1] not in _GAMMAS)


def resolve_icc_profile(color_space: ColorSpace, frame: np.ndarray) -> bytes | None:
    """Return the embedded profile, or one equivalent to the other fields, or `None` for untagged sRGB."""
    if color_space.icc_profile or color_space.requires_cicp:
        return color_space.icc_profile
    chunks = color_space.png_chunks
    chromaticities: tuple[float, ...] = _SRGB_CHROMATICITIES
    gamma = None
    if color_space.cicp:
        chromaticities, gamma = _CHROMATICITIES[color_space.cicp[0]], _GAMMAS[color_space.cicp[1]]
    elif b"sRGB" not in chunks:
        if len(chunks.get(b"cHRM", b"")) == 32:
            chromaticities = tuple(value / _PNG_FIXED_POINT for value in struct.unpack(">8I", chunks[b"cHRM"]))
        if encoding_exponent := int.from_bytes(chunks.get(b"gAMA", b"")):
            gamma = _PNG_FIXED_POINT / encoding_exponent
    has_srgb_primaries = is_gray(frame) or np.allclose(chromaticities, _SRGB_CHROMATICITIES, atol=1e-3)
    # PNG encoders write a gamma of 2.2 to mean sRGB.
    is_srgb = has_srgb_primaries and (gamma is None or abs(gamma - 2.2) < 0.01)
    is_adobe_rgb = color_space.is_adobe_rgb and not is_gray(frame)
    if is_srgb and not is_adobe_rgb:
        return None

    import imagecodecs

    if is_srgb:
        return imagecodecs.cms_profile("adobergb")
    if is_gray(frame):
        return imagecodecs.cms_profile("gray", gamma=gamma)
    white, *primaries = ((x, y, 1.0) for x, y in zip(chromaticities[::2], chromaticities[1::2], strict=True))
    return imagecodecs.cms_profile(
        "rgb",
        whitepoint=white,
        primaries=[value for primary in primaries for value in primary],
        gamma=gamma,
        transferfunction=None if gamma else "srgb",
    )


def convert_to_srgb(frame: np.ndarray, icc_profile: bytes | None, *, is_cmyk: bool = False) -> np.ndarray:
    """Return `frame` in sRGB with the same dtype and alpha. Gray stays gray.

    A profile for another color model than the frame's is ignored, as viewers ignore it.
    """
    color, alpha = (frame, None) if is_cmyk else split_alpha(frame)
    color_model = "cmyk" if is_cmyk else "gray" if is_gray(frame) else "rgb"
    if not icc_profile or icc_profile[16:20].strip().lower() != color_model.encode():
        return _convert_uncalibrated_cmyk(frame) if is_cmyk else frame

    import imagecodecs

    try:
        converted = imagecodecs.cms_transform(
            np.ascontiguousarray(color),
            icc_profile,
            imagecodecs.cms_profile("sgray" if color_model == "gray" else "srgb"),
            colorspace=color_model,
            outcolorspace="gray" if color_model == "gray" else "rgb",
        )
    except imagecodecs.CmsError as error:
        raise InputError(
            f"The ICC profile is corrupt ({error}), so the colors cannot be converted to sRGB. "
            "Remove the profile, or write a TIFF, which stores it unchanged."
        ) from error
    return merge_alpha(converted.clip(0, get_max_value(frame.dtype)), alpha)


def _convert_uncalibrated_cmyk(frame: np.ndarray) -> np.ndarray:
    transmittance = ~frame
    rgb = transmittance[..., :3] * (transmittance[..., 3:] / np.float32(get_max_value(frame.dtype)))
    return np.rint(rgb).astype(frame.dtype)
