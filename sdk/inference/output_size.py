"""The output size that the `size` and `scale` options request."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

from sdk.errors import OptionError
from sdk.utils.validation import MAX_PIXELS, validate_integer

MAX_REDUCTION, MAX_ENLARGEMENT = 32, 64
"""Of each side, relative to the input. They bound the halo and the output of a tile."""

SizeOption = tuple[int | None, int | None]


def validate_size_options(size: Any, scale: Any) -> None:
    """Raise `OptionError` unless `size` and `scale` are valid, and at most one of them is set."""
    if size is not None and scale is not None:
        raise OptionError(f"size={size!r} and scale={scale!r} both set the output size. Pass only one of them.")
    if scale is not None and (
        isinstance(scale, bool) or not isinstance(scale, Real) or not 0 < float(scale) < math.inf
    ):
        raise OptionError(f"scale cannot be {scale!r}. Expected a positive number.")
    if size is not None:
        if not isinstance(size, Sequence) or len(size) != 2 or (size[0] is None and size[1] is None):
            raise OptionError(f"size cannot be {size!r}. Expected (height, width), of which one may be None.")
        for name, length in zip(("height", "width"), size, strict=True):
            if length is not None:
                validate_integer(f"The {name} in size", length, 1, MAX_PIXELS)


def resolve_output_size(
    input_size: tuple[int, int], model_scale: int, size: SizeOption | None = None, scale: float | None = None
) -> tuple[int, int]:
    """Return the output height and width. A side that `size` omits keeps the aspect ratio, rounded to nearest."""
    input_height, input_width = input_size
    if size is None and scale is None:
        return model_scale * input_height, model_scale * input_width
    validate_size_options(size, scale)
    height, width = size or (None, None)
    factor = height / input_height if height else width / input_width if width else float(scale or 1)
    factor = min(factor, MAX_PIXELS)
    height = int(height or max(1, math.floor(factor * input_height + 0.5)))
    width = int(width or max(1, math.floor(factor * input_width + 0.5)))
    for length, input_length in ((height, input_height), (width, input_width)):
        if not input_length / MAX_REDUCTION <= length <= input_length * MAX_ENLARGEMENT:
            option = f"size={size!r}" if size else f"scale={scale!r}"
            raise OptionError(
                f"{option} turns {input_width}×{input_height} into {width}×{height}. Each side must be from "
                f"1/{MAX_REDUCTION} to {MAX_ENLARGEMENT} times that of the input. Resize the image in two steps."
            )
    return height, width
