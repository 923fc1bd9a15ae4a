"""The interface between the caller's image objects and the planes that programs read and write."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from engines.device_array import Array
from sdk.pixel_formats.base import PixelFormat


class ImageAdapter(Protocol):
    """One image, or a batch of them, that the caller passed or will receive."""

    @property
    def format(self) -> PixelFormat:
        """The pixel format of `planes`."""

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""

    @property
    def planes(self) -> Mapping[str, Array]:
        """Views with a leading batch axis, laid out as the format's graphs take them."""

    def allocate_output(self, size: tuple[int, int]) -> "ImageAdapter":
        """Return an uninitialized image of the same type and format, with the height and width `size`."""

    def copy(self) -> "ImageAdapter":
        """Return an image that later changes to the caller's object do not affect."""

    def unwrap(self) -> Any:
        """Return the object that the caller receives."""


def get_named_planes(images: Mapping[str, ImageAdapter]) -> dict[str, Array]:
    """Return the planes of `images` by their tensor names, `NAME.PLANE`."""
    return {f"{name}.{key}": plane for name, image in images.items() for key, plane in image.planes.items()}


def view_as_bytes(plane: Array) -> Array:
    """Return a 16-bit `plane` with a last axis of low and high byte, as graphs take it. Others are unchanged."""
    if plane.dtype.type is not np.uint16:
        return plane
    all_axes = (slice(None),) * plane.ndim
    pairs = plane[(*all_axes, None)].view(np.uint8)
    return pairs if plane.dtype.str == "<u2" else pairs[(*all_axes, slice(None, None, -1))]
