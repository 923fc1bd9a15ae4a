"""Validation of options and image sizes."""

import operator
from collections.abc import Sequence
from typing import Any

from sdk.errors import InputError, OptionError

MAX_PIXELS = 175_000_000
"""The limit for one input image."""


def validate_choice[Choice](name: str, value: object, choices: Sequence[Choice]) -> Choice:
    """Return the item of `choices` that equals `value`, or raise `OptionError` for the option `name`."""
    for choice in choices:
        if isinstance(value, type(choice)) and value == choice:
            return choice
    raise OptionError(f"{name} cannot be {value!r}. Choose one of: {', '.join(map(str, choices))}.")


def validate_integer(name: str, value: Any, min_value: int, max_value: int) -> int:
    """Return `value` as an `int` within the inclusive limits, or raise `OptionError` for the option `name`."""
    if isinstance(value, bool) or not hasattr(value, "__index__") or not min_value <= value <= max_value:
        raise OptionError(f"{name} cannot be {value!r}. Expected an integer from {min_value} to {max_value}.")
    return operator.index(value)


def validate_fraction(name: str, value: Any) -> float:
    """Return `value` as a `float` in [0, 1], or raise `OptionError` for the option `name`."""
    if isinstance(value, str) or not hasattr(value, "__float__") or not 0 <= value <= 1:
        raise OptionError(f"{name} cannot be {value!r}. Expected a number from 0 to 1.")
    return float(value)


def validate_image_size(height: int, width: int, description: str = "The image") -> None:
    """Raise `InputError`, starting with `description`, if an image has more than `MAX_PIXELS`."""
    if height * width > MAX_PIXELS:
        raise InputError(
            f"{description} is {width}×{height}, over the limit of {MAX_PIXELS // 10**6} megapixels. Split it."
        )
