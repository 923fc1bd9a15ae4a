"""A directory of ground-truth images, and the low-resolution input of each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sdk.errors import InputError, OptionError
from sdk.image_io.discovery import find_images
from sdk.image_io.pairs import match_image_pairs, read_image_pair, validate_ground_truth_paths
from sdk.image_io.reader import read_rgb
from sdk.imaging.codecs import apply_jpeg
from sdk.imaging.degradation_profiles import DegradationProfile
from sdk.imaging.degradations import degrade_image
from sdk.imaging.resize import crop_to_multiple, make_lr_hr_pair

_MIN_SIDE_LENGTH = 32


@dataclass(frozen=True)
class InputOptions:
    """How an input is obtained. By default, it is the bicubic downsampling of its ground truth."""

    low_resolution_directory: Path | None = None
    profile: DegradationProfile | None = None
    seed: int = 0
    jpeg_quality: int | None = None
    """Applied last."""

    def __post_init__(self) -> None:
        if self.low_resolution_directory and self.profile:
            raise OptionError("--degrade and --low-resolution each define the inputs. Pass only one of them.")


@dataclass(frozen=True)
class Sample:
    """One image to score."""

    name: str
    """Its path relative to the dataset's directory."""
    path: Path
    low_resolution_path: Path | None = None
    reference_paths: Sequence[Path] | None = None
    """The other images of its scene, if it is a scene's target."""


class Dataset:
    """The samples in and below `directory`. Raises `InputError` if it has downscaled copies of its own images."""

    def __init__(self, directory: Path, scale: int, options: InputOptions | None = None) -> None:
        self.scale, self.options = scale, options or InputOptions()
        if self.options.low_resolution_directory:
            pairs = match_image_pairs(directory, self.options.low_resolution_directory, scale)
            self.samples = [Sample(format_name(path, directory), path, other) for path, other in pairs]
        else:
            paths = find_images(directory)
            scenes = find_scenes(paths)
            references = {path for reference_paths in scenes.values() for path in reference_paths}
            self.samples = [
                Sample(format_name(path, directory), path, reference_paths=scenes.get(path))
                for path in paths
                if path in scenes or path not in references
            ]
        validate_ground_truth_paths([sample.path for sample in self.samples])

    def load_pair(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        """Return the input and the ground truth as uint8 RGB. Random degradations depend on the seed and the name."""
        scale, options = self.scale, self.options
        if sample.low_resolution_path:
            low_resolution, ground_truth = read_image_pair(sample.path, sample.low_resolution_path, scale)
            validate_min_size(sample.path, ground_truth.shape[:2])
        else:
            image = read_rgb(sample.path)
            validate_min_size(sample.path, image.shape[:2])
            if options.profile:
                ground_truth = crop_to_multiple(image, scale)
                rng = np.random.default_rng([options.seed, *sample.name.encode()])
                low_resolution = degrade_image(ground_truth, scale, options.profile, rng)
            else:
                low_resolution, ground_truth = make_lr_hr_pair(image, scale)
        if options.jpeg_quality:
            low_resolution = apply_jpeg(low_resolution, options.jpeg_quality)
        return low_resolution, ground_truth


def find_scenes(paths: Sequence[Path]) -> dict[Path, list[Path]]:
    """Map each image named `target` to the other images of its directory, which are its references."""
    targets = (path for path in paths if path.stem.lower() == "target")
    return {target: [path for path in paths if path.parent == target.parent and path != target] for target in targets}


def format_name(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, with forward slashes, and with escapes for bytes that are not UTF-8."""
    return "/".join(bytes(Path(part)).decode(errors="backslashreplace") for part in path.relative_to(directory).parts)


def validate_min_size(path: Path, size: Sequence[int]) -> None:
    """Raise `InputError` if `size`, a height and a width, is too small for the metrics."""
    if min(size) < _MIN_SIDE_LENGTH:
        raise InputError(
            f"{path} is {size[1]}×{size[0]}, too small to score; expected at least "
            f"{_MIN_SIDE_LENGTH}×{_MIN_SIDE_LENGTH}. Remove it."
        )
