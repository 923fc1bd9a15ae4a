"""One reference image, with its luma and features."""

import os
import threading
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps

from sdk.adapters.array import ArrayAdapter
from sdk.errors import InputError, InputTypeError, NotFoundError
from sdk.image_io.pillow import to_array
from sdk.image_io.reader import read_rgb
from sdk.reference.features import Features, detect_features
from sdk.utils.validation import validate_image_size

DEFAULT_RESULT_COUNT = 4
"""The number of references that a search returns by default."""
_MAX_SIDE_LENGTH = 32_000
"""`cv2.remap` uses 16-bit coordinates."""


class ReferenceImage:
    """A path, PIL image or array as uint8 luma. A file is decoded, and features are detected, on first use."""

    def __init__(self, image: Any, *, bgr: bool = False, planar: bool = False) -> None:
        self.path = Path(image) if isinstance(image, str | os.PathLike) else None
        if self.path and not self.path.is_file():
            raise NotFoundError(f"The reference image {self.path} is not a file. Check the path.")
        if isinstance(image, Image.Image):
            image, bgr, planar = to_array(ImageOps.exif_transpose(image)), False, False
        self._luma = None if self.path else _convert_to_luma(ArrayAdapter(image, bgr, planar))
        self._features: dict[int, Features] = {}
        self._lock = threading.RLock()

    @property
    def luma(self) -> np.ndarray:
        """H×W uint8."""
        with self._lock:
            if self._luma is None:
                assert self.path
                self._luma = _convert_to_luma(ArrayAdapter(read_rgb(self.path)))
            return self._luma

    def get_features(self, side_length: int) -> Features:
        """Return the features that are detected with the longer dimension resized to `side_length`. Cached."""
        with self._lock:
            if side_length not in self._features:
                self._features[side_length] = detect_features(self.luma, side_length)
            return self._features[side_length]


def _convert_to_luma(image: ArrayAdapter) -> np.ndarray:
    values = image.view
    if not isinstance(values, np.ndarray):
        raise InputTypeError("A reference image is in GPU memory; expected host memory. Copy it to the host.")
    if values.ndim > 3:
        raise InputTypeError(f"A reference image has shape {values.shape}; expected no batch axis. Pass a list.")
    validate_image_size(*image.size, "A reference image")
    if max(image.size) > _MAX_SIDE_LENGTH:
        raise InputError(
            f"A reference image is {max(image.size)} pixels long; expected at most {_MAX_SIDE_LENGTH}. Crop it."
        )
    values = np.atleast_3d(values.transpose(1, 2, 0) if image.planar and values.ndim == 3 else values)
    if values.dtype.kind == "f" and not -0.5 <= values.min() <= values.max() <= 1.5:
        raise InputError(
            f"A float reference image has values from {values.min():g} to {values.max():g}; expected [0, 1] and no "
            "NaN. Scale it, or pass it as uint8."
        )
    if values.dtype != np.uint8:
        values = (np.clip(values, 0, 1) * 255 if values.dtype.kind == "f" else values / 257).round().astype(np.uint8)
    if values.shape[2] < 3:
        return values[..., 0].copy()
    return cv2.cvtColor(np.ascontiguousarray(values[..., :3]), cv2.COLOR_BGR2GRAY if image.bgr else cv2.COLOR_RGB2GRAY)
