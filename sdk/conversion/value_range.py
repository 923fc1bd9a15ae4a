"""Finds the range of pixel values that a third-party network takes and returns."""

from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np

from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY, crop_or_pad, to_float
from sdk.errors import ModelError
from sdk.image_io.reader import read_rgb
from sdk.models.manifest import SizeConstraints
from sdk.pixel_formats.luma import WEIGHTS


@dataclass(frozen=True)
class ValueRange:
    black: float
    white: float

    def from_unit(self, values: np.ndarray) -> np.ndarray:
        """Map `values` from [0, 1] to this range."""
        return values * np.float32(self.white - self.black) + np.float32(self.black)

    def to_unit(self, values: np.ndarray) -> np.ndarray:
        """Map `values` from this range to [0, 1]."""
        return (values - np.float32(self.black)) / np.float32(self.white - self.black)

    def __str__(self) -> str:
        return f"[{self.black:g}, {self.white:g}]"


UNIT_RANGE = ValueRange(0, 1)
_RANGES = (UNIT_RANGE, ValueRange(0, 255), ValueRange(-1, 1))
_PROBE_IMAGE = "flowers.png"
_PROBE_SIZE = (96, 96)
_BLOCK_SIZE = 4
"""Images are compared as means of blocks of this many input pixels, which denoising and sharpening hardly change."""
_CONCLUSIVE_ERROR, _MAX_ERROR = 0.1, 0.7
"""Relative to the error of a flat image of the mean value."""
_MIN_IMPROVEMENT = 4
"""A less common range must divide the error by this. A residual network that saturates copies its input."""


def find_value_ranges(
    function: Callable[[np.ndarray], np.ndarray], channels: int, constraints: SizeConstraints
) -> tuple[ValueRange, ValueRange]:
    """Return the input and output range in which the result of `function`, downsampled, resembles its input.

    `function` maps 1×C×H×W to 1×C×sH×sW. Raises `ModelError` if no pair of ranges fits.
    """
    pixels = read_rgb(SAMPLE_IMAGE_DIRECTORY / _PROBE_IMAGE)
    image = crop_or_pad(to_float(pixels @ WEIGHTS[:, None] if channels == 1 else pixels), _PROBE_SIZE, constraints)
    size = [max(2, side_length // _BLOCK_SIZE) for side_length in image.shape[:1:-1]]

    def downsample(tensor: np.ndarray) -> np.ndarray:
        return cv2.resize(tensor[0].transpose(1, 2, 0), size, interpolation=cv2.INTER_AREA)

    expected = downsample(image)
    flat_error = float(np.abs(expected - expected.mean()).mean())
    best_error, best_ranges = np.inf, (UNIT_RANGE, UNIT_RANGE)
    for input_range in _RANGES:
        output = downsample(function(input_range.from_unit(image)))
        for output_range in dict.fromkeys((input_range, *_RANGES)):
            error = float(np.abs(output_range.to_unit(output) - expected).mean()) / flat_error
            if error <= _MAX_ERROR and error * _MIN_IMPROVEMENT < best_error:
                best_error, best_ranges = error, (input_range, output_range)
        if best_error <= _CONCLUSIVE_ERROR:
            break
    if best_error > _MAX_ERROR:
        raise ModelError(
            f"Its output does not resemble its input for values in {', '.join(map(str, _RANGES))}. "
            "Check that it is an upscaler, and export it with its normalization inside the graph."
        )
    return best_ranges
