"""The decoded form of an image file, and the interface of its decoders."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from sdk.errors import InputError
from sdk.image_io.color import ColorSpace
from sdk.image_io.metadata.blocks import Metadata
from sdk.utils.validation import MAX_PIXELS


@dataclass(frozen=True)
class DecodedImage:
    """The frames of an image file in display orientation, with their color space and metadata."""

    frames: list[np.ndarray]
    """H×W gray, or H×W×C of gray and alpha, RGB, RGBA or CMYK. Several for an animation or a multi-page file."""
    is_cmyk: bool = False
    is_lossy: bool = False
    bit_depth: int = 8
    """Bits per sample in the file. Frames of 9 to 16 bits are scaled to the full range of uint16."""
    durations_ms: list[float] = field(default_factory=list)
    """Empty unless the image is an animation."""
    loop_count: int = 1
    """How many times an animation plays; 0 is infinite."""
    color_space: ColorSpace = field(default_factory=ColorSpace)
    metadata: Metadata = field(default_factory=Metadata)


@dataclass(frozen=True)
class DecodedFrame:
    """One frame or page in display orientation."""

    pixels: np.ndarray
    bit_depth: int = 8
    is_cmyk: bool = False
    icc_profile: bytes | None = None
    duration_ms: float | None = None
    """`None` for a page or a still image."""


class ImageDecoder(ABC):
    """An open image file. Construction parses the header only."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @cached_property
    def data(self) -> bytes:
        """The contents of the file."""
        return self.path.read_bytes()

    @property
    @abstractmethod
    def size(self) -> tuple[int, int]:
        """The height and width of the first frame in display orientation."""

    @property
    def is_lossy(self) -> bool:
        """Whether the pixels were stored with lossy compression."""
        return False

    @property
    def loop_count(self) -> int:
        """How many times an animation plays; 0 is infinite."""
        return 0

    @abstractmethod
    def decode_frames(self) -> Iterator[DecodedFrame]:
        """Yield each frame or page, without previews. Validate a frame's size before decoding it."""

    def read_color_space(self) -> ColorSpace:
        """Return the color description, except for the ICC profile, which belongs to each frame."""
        return ColorSpace()

    @abstractmethod
    def read_metadata(self) -> Metadata:
        """Return the metadata blocks. Call this after `decode_frames`."""

    @abstractmethod
    def close(self) -> None:
        """Close the file."""


def validate_pixel_count(pixel_count: int, path: Path) -> None:
    """Raise `InputError` if the frames of `path`, which have `pixel_count` pixels together, exceed the limit."""
    if pixel_count > MAX_PIXELS:
        raise InputError(
            f"{path} has at least {pixel_count // 10**6} megapixels in all its frames, over the limit of "
            f"{MAX_PIXELS // 10**6}. Split the file."
        )
