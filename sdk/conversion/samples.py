"""The images that models are calibrated and measured on, as 1×C×H×W floats."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from engines.graph.tensor_spec import TensorSpec
from sdk.image_io.discovery import find_images
from sdk.image_io.reader import read_rgb
from sdk.imaging.codecs import apply_jpeg
from sdk.models.architectures import StageName
from sdk.models.manifest import SizeConstraints
from sdk.pixel_formats.luma import WEIGHTS

SAMPLE_IMAGE_DIRECTORY = Path(__file__).parent / "sample_images"

_MAX_IMAGE_COUNT = 32
_SIDE_LENGTH = 144
_JPEG_QUALITY = 40
_MAX_WEIGHTS_FOR_ALL_SAMPLES = 2_000_000
"""Larger networks get fewer images, so that measuring takes seconds."""


@dataclass(frozen=True)
class SampleSet:
    calibration: list[np.ndarray]
    """Some are compressed: features that respond to JPEG blocks would exceed the range seen on clean images."""
    verification: list[np.ndarray]
    """Other images, unless there is only one."""
    patterns: list[np.ndarray]
    """Harder than photos: a halftone on a ramp, and noise."""


def load_samples(
    directory: Path | None, constraints: SizeConstraints, graphs: Mapping[StageName, onnx.ModelProto]
) -> SampleSet:
    """Return samples from `directory`, or the bundled images, in the sizes and channels that `graphs` take."""
    weight_count = sum(math.prod(tensor.dims) for graph in graphs.values() for tensor in graph.graph.initializer)
    is_gray = TensorSpec.read(next(iter(graphs.values())).graph.input[0]).dims[1] == 1
    paths = find_images(directory or SAMPLE_IMAGE_DIRECTORY)
    image_count = min(
        len(paths), max(4, _MAX_IMAGE_COUNT * _MAX_WEIGHTS_FOR_ALL_SAMPLES // (8 * weight_count + 1)), _MAX_IMAGE_COUNT
    )
    images = [read_rgb(paths[index * len(paths) // image_count]) for index in range(image_count)]
    length = _SIDE_LENGTH if weight_count <= 2 * _MAX_WEIGHTS_FOR_ALL_SAMPLES else _SIDE_LENGTH * 2 // 3

    def to_tensors(arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
        # Sizes differ, to detect a graph that works at only one size.
        floats = [to_float(array @ WEIGHTS[:, None] if is_gray else array) for array in arrays]
        return [
            crop_or_pad(array, (length - i % 3 * 3, length - i % 2 * 5), constraints) for i, array in enumerate(floats)
        ]

    y, x = np.mgrid[:length, :length]
    halftone = np.dstack([x * 128 // length + 127 * ((x // 2 + y // 2) % 2)] * 3)
    noise = np.random.default_rng(0).integers(256, size=(length, length, 3))
    calibration = [*images[::2], *(apply_jpeg(image, _JPEG_QUALITY) for image in images[::4])]
    return SampleSet(to_tensors(calibration), to_tensors(images[1::2] or images), to_tensors([halftone, noise]))


def to_float(image: np.ndarray) -> np.ndarray:
    """Convert H×W×C code values to 1×C×H×W floats in [0, 1]."""
    return np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32) / 255


def crop_or_pad(image: np.ndarray, size: tuple[int, int], constraints: SizeConstraints) -> np.ndarray:
    """Return the center of `image`, cropped or mirrored to the allowed size that is nearest to `size`."""
    allowed_size = constraints.fixed or [constraints.round_up(length) for length in size]
    padding = [max(target - length, 0) for target, length in zip(allowed_size, image.shape[2:], strict=True)]
    image = np.pad(image, [(0, 0), (0, 0), *((0, amount) for amount in padding)], mode="symmetric")
    top, left = ((length - target) // 2 for target, length in zip(allowed_size, image.shape[2:], strict=True))
    return image[..., top : top + allowed_size[0], left : left + allowed_size[1]].copy()
