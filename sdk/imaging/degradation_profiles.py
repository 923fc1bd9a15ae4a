"""The probabilities and ranges of the degradations that training and evaluation apply."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, NonNegativeFloat, PositiveFloat, ValidationError, model_validator

from sdk.errors import OptionError, format_validation_error
from sdk.utils.schema import StrictModel
from sdk.utils.toml import merge_tables, read_toml

Probability = Annotated[float, Field(ge=0, le=1)]
ResizeFilter = Literal["bicubic", "lanczos", "bilinear", "area", "hamming", "aliased", "subpixel"]
Codec = Literal["none", "jpeg", "webp", "h264", "mpeg4"]


def _validate_range(bounds: tuple[Any, Any]) -> tuple[Any, Any]:
    if bounds[0] > bounds[1]:
        raise ValueError(f"expected [minimum, maximum], got {list(bounds)}")
    return bounds


def _validate_weights(weights: dict[str, float]) -> dict[str, float]:
    if not any(weights.values()):
        raise ValueError("expected at least one positive weight")
    return weights


type Range[Value] = Annotated[tuple[Value, Value], AfterValidator(_validate_range)]
type Weights[Key] = Annotated[dict[Key, NonNegativeFloat], AfterValidator(_validate_weights)]


class BlurOptions(StrictModel):
    probability: Probability = 0.0
    sigma: Range[Annotated[float, Field(gt=0, le=8)]] = (0.15, 0.5)
    """In low-resolution pixels."""
    anisotropic_probability: Probability = 0.35
    aspect_ratio: Range[Annotated[float, Field(gt=0, le=1)]] = (0.5, 1.0)
    """Minor over major axis of an anisotropic kernel."""
    exponent: Range[PositiveFloat] = (0.8, 2.0)
    """Shape of an anisotropic kernel: 1 is a Gaussian, and larger values approach a disc."""


class NoiseOptions(StrictModel):
    probability: Probability = 0.0
    sigma: Range[NonNegativeFloat] = (0.5, 6.0)
    """In 8-bit code values."""
    skew: PositiveFloat = 1.7
    """Exponent of the uniform variate that selects `sigma`. Above 1, weak noise is more frequent."""
    color_probability: Probability = 0.5
    correlated_probability: Probability = 0.4
    correlation_sigma: Range[PositiveFloat] = (0.5, 0.9)
    shot_probability: Probability = 0.4
    """Probability that the variance is proportional to the luminance."""


class SharpeningOptions(StrictModel):
    """An unsharp mask on the low-resolution image, which leaves halos."""

    probability: Probability = 0.0
    amount: Range[NonNegativeFloat] = (0.2, 0.9)
    sigma: Range[PositiveFloat] = (0.6, 1.4)


class CompressionOptions(StrictModel):
    codecs: Weights[Codec] = Field(default={"none": 1.0})
    """Relative frequency of each codec."""
    quality: Range[Annotated[int, Field(ge=1, le=100)]] = (35, 95)
    """JPEG and WebP."""
    chroma_subsampling_probability: Probability = 0.75
    h264_qp: Range[Annotated[int, Field(ge=0, le=51)]] = (20, 36)
    mpeg4_quantizer: Range[Annotated[int, Field(ge=1, le=31)]] = (2, 12)
    frame_count: Range[Annotated[int, Field(ge=1, le=30)]] = (1, 3)
    """Length of the pan that a video codec encodes. Its last frame is used, so above 1 that is a predicted frame."""
    max_motion: NonNegativeFloat = 1.5
    """Pixels a frame."""
    max_block_offset: Annotated[int, Field(ge=0, le=64)] = 15
    """The codec's block grid is shifted at random by up to this many pixels, as cropping shifts it."""


class SecondPassOptions(StrictModel):
    """An earlier round of resizing and compression, as in an image that was saved twice."""

    probability: Probability = 0.0
    size: Range[PositiveFloat] = (0.75, 1.6)
    """Size of the intermediate image, relative to the low-resolution one."""


class DegradationProfile(StrictModel):
    """Validates from a table of changes to the built-in profile that its `extends` names, or from a profile's name."""

    blur: BlurOptions = BlurOptions()
    second_pass: SecondPassOptions = SecondPassOptions()
    resize_filters: Weights[ResizeFilter] = Field(default={"bicubic": 1.0})
    """Relative frequencies. `aliased` is bilinear without antialiasing; `subpixel` is an LCD's text rendering."""
    noise: NoiseOptions = NoiseOptions()
    sharpening: SharpeningOptions = SharpeningOptions()
    compression: CompressionOptions = CompressionOptions()

    @model_validator(mode="before")
    @classmethod
    def _resolve_base_profile(cls, value: Any) -> Any:
        table = {"extends": value} if isinstance(value, str) else value
        if not isinstance(table, dict) or "extends" not in table:
            return table
        if table["extends"] not in list_profiles():
            raise ValueError(f"unknown profile {table['extends']!r}; expected one of: {', '.join(list_profiles())}")
        changes = {key: item for key, item in table.items() if key != "extends"}
        return merge_tables(_read_builtin_profiles()[table["extends"]], changes)


@cache
def _read_builtin_profiles() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def list_profiles() -> list[str]:
    """Return the names of the built-in profiles."""
    return list(_read_builtin_profiles())


def load_profile(profile: str) -> DegradationProfile:
    """Return the built-in profile of that name, or the one in that TOML file."""
    try:
        return DegradationProfile.model_validate(read_toml(Path(profile)) if Path(profile).is_file() else profile)
    except ValidationError as error:
        raise OptionError(f"Invalid degradation profile {profile!r}: {format_validation_error(error)}.") from error
