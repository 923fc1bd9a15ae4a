"""Upscaling one image file."""

import math
import threading
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from sdk.errors import OptionError
from sdk.image_io.formats import ImageFormat
from sdk.image_io.reader import read_image
from sdk.image_io.writer import convert_for_format, encode_image, get_output_bit_depth, validate_output_sizes
from sdk.inference.output_size import resolve_output_size

type UpscaleFunction = Callable[..., np.ndarray]
"""`Upscaler.run`, with any references bound."""

_LARGE_OUTPUT_BYTES = 2**27
_large_output_lock = threading.Lock()
"""Lets a process hold one output above `_LARGE_OUTPUT_BYTES` at a time."""


@dataclass(frozen=True)
class ImageOptions:
    """How image files are resized and written. At most `scale`, or `height` and `width`, is set."""

    quality: int | None = None
    scale: float | None = None
    height: int | None = None
    width: int | None = None
    strip_metadata: bool = False

    def __post_init__(self) -> None:
        if self.scale is not None and not 0 < self.scale < math.inf:
            raise OptionError(f"--scale is {self.scale}, expected a positive number such as 2 or 1.5.")
        if self.scale is not None and (self.height or self.width):
            raise OptionError("--scale cannot be combined with --height or --width. Pass one or the other.")

    def compute_output_size(self, input_size: tuple[int, int], model_scale: int) -> tuple[int, int]:
        """Return the output height and width for an input of `input_size`."""
        size = (self.height, self.width) if self.height or self.width else None
        return resolve_output_size(input_size, model_scale, size, self.scale)


@dataclass(frozen=True)
class EncodedImage:
    """An output file, and what it lacks of its input. A Ray worker's log does not reach the user."""

    data: bytes
    warnings: tuple[str, ...]


def upscale_image_file(
    upscale: UpscaleFunction, model_scale: int, source: Path, image_format: ImageFormat, options: ImageOptions
) -> EncodedImage:
    """Upscale every frame of `source`, and encode the frames with their metadata as `image_format`."""
    image = read_image(source)
    if options.strip_metadata:
        image = replace(image, metadata=image.metadata.strip())
    sizes = [options.compute_output_size(frame.shape[:2], model_scale) for frame in image.frames]
    validate_output_sizes(sizes, image_format)
    image = convert_for_format(image, image_format)

    def upscale_frame(frame: np.ndarray, size: tuple[int, int]) -> np.ndarray:
        if image.is_cmyk:  # Invert CMY to RGB and K to gray, upscale each, then invert the outputs.
            return ~np.dstack([upscale(~frame[..., :3], size=size), upscale(~frame[..., 3], size=size)])
        return upscale(frame, size=size)

    output_bytes = sum(frame[0, 0].nbytes * h * w for frame, (h, w) in zip(image.frames, sizes, strict=True))
    with _large_output_lock if output_bytes > _LARGE_OUTPUT_BYTES else nullcontext():
        frames = list(map(upscale_frame, image.frames, sizes))
        data = encode_image(replace(image, frames=frames), image_format, options.quality)

    warnings = []
    if labels := dict.fromkeys(image.metadata.omitted_labels):
        warnings.append(f"not carried over to the {image_format.name} output: {', '.join(labels)}")
    if (bit_depth := get_output_bit_depth(image, image_format)) < image.bit_depth:
        warnings.append(f"reduced from {image.bit_depth} to {bit_depth} bits per sample for {image_format.name}")
    return EncodedImage(data, tuple(warnings))
