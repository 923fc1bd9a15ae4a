"""The pretrained models, their purposes, and the defaults among them."""

from dataclasses import dataclass
from pathlib import Path

from sdk.errors import NotFoundError

PRETRAINED_DIRECTORY = Path(__file__).parents[1] / "shipped"
DEFAULT_MODEL = "dtsn_x4"
DEFAULT_VIDEO_MODEL = "fast_x4"
DEFAULT_REFERENCE_MODEL = "dhn_x4"

_PURPOSES = {
    "dtsn": "Clean photos: adds realistic texture, adjustable with detail",
    "restore": "Compressed, noisy or blurred images and video: removes the artifacts",
    "fast": "Video and real-time use: the fastest, with no synthesized texture",
    "dhn": "Photos with reference images of the same scene: transfers their detail",
}
"""A pretrained model is named `FAMILY_xSCALE`."""


@dataclass(frozen=True)
class ModelInfo:
    """A pretrained model."""

    name: str
    """The value to pass to `Upscaler`."""
    family: str
    scale: int
    purpose: str


def list_pretrained_models() -> list[str]:
    """Return the names of the pretrained models, sorted."""
    return sorted(path.stem for path in PRETRAINED_DIRECTORY.glob("*.json"))


def get_pretrained_manifest_path(name: str) -> Path:
    """Return the path of the manifest of the pretrained model `name`."""
    return PRETRAINED_DIRECTORY / f"{name}.json"


def list_models() -> list[ModelInfo]:
    """Return the name, family, scale and purpose of each pretrained model, sorted by name."""
    models = []
    for name in list_pretrained_models():
        family, _, scale = name.rpartition("_x")
        models.append(ModelInfo(name, family, int(scale), _PURPOSES[family]))
    return models


def select_default_model(family: str, scale: float) -> str:
    """Return the name of the model of `family` with the smallest scale of at least `scale`, else with the largest."""
    models = sorted((model for model in list_models() if model.family == family), key=lambda model: model.scale)
    if not models:
        raise NotFoundError(f"There is no pretrained model {family!r} in {PRETRAINED_DIRECTORY}. Reinstall sr-sdk.")
    return next((model for model in models if model.scale >= scale), models[-1]).name
