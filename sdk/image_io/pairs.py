"""Matching ground-truth images with low-resolution ones by name, in the layouts of DIV2K and BasicSR."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import permutations
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from sdk.errors import InputError
from sdk.image_io.discovery import find_images
from sdk.image_io.reader import read_rgb

_STEM_SUFFIX = re.compile(r"([_\-. ]?(x[1-8](m|d|w\d?)?|srf_\d|lrbi)|[_\-. ](lr|hr|lq|hq|gt))+$", re.IGNORECASE)
"""As in `0001x4`, `0001x4m`, `baby_LRBI_x4` and `img_001_SRF_4_LR`."""
_SCALE_DIRECTORY = re.compile(r"x[1-8](_sub)?", re.IGNORECASE)
_MIN_CORRELATION = 0.9


def match_image_pairs(
    ground_truth_directory: Path, low_resolution_directory: Path, scale: int
) -> list[tuple[Path, Path]]:
    """Return (ground truth, low resolution) paths for every ground-truth image, with their sizes checked.

    Names match without their suffix, a tag such as `x4` or `_LR`, and directories such as `X4`. Where several scales
    are present, the image whose size fits `scale` is used. Raises `InputError` unless exactly one fits.
    """
    candidates = defaultdict(list)
    for path in find_images(low_resolution_directory, skip=ground_truth_directory):
        candidates[_get_pair_key(path, low_resolution_directory)].append(path)
    pairs = []
    for path in find_images(ground_truth_directory, skip=low_resolution_directory):
        named = candidates[_get_pair_key(path, ground_truth_directory)]
        if not named:
            raise InputError(
                f"{path} has no low-resolution image in {low_resolution_directory}. "
                f"Expected {path.name} or {path.stem}x{scale}{path.suffix}, in the same subdirectory."
            )
        size = _read_size(path)
        matches = [other for other in named if _is_downscaled_size(_read_size(other), size, scale)]
        if not matches:
            raise InputError(
                f"{named[0]} is {_format_size(_read_size(named[0]))}, but {path} is {_format_size(size)}, so scale "
                f"{scale} expects {_format_size([length // scale for length in size])}. Check the scale."
            )
        if len(matches) > 1:
            raise InputError(f"{path} matches both {matches[0]} and {matches[1]}. Keep one of them.")
        pairs.append((path, matches[0]))
    return pairs


def read_image_pair(ground_truth_path: Path, low_resolution_path: Path, scale: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the low-resolution image and the ground truth as uint8 RGB, cropped so that their ratio is `scale`."""
    ground_truth, low_resolution = read_rgb(ground_truth_path), read_rgb(low_resolution_path)
    if not _is_downscaled_size(low_resolution.shape[:2], ground_truth.shape[:2], scale):
        raise InputError(f"{low_resolution_path} and {ground_truth_path} differ in orientation. Rotate one of them.")
    height, width = (length // scale for length in ground_truth.shape[:2])
    return low_resolution[:height, :width], ground_truth[: height * scale, : width * scale]


def validate_ground_truth_paths(paths: Sequence[Path]) -> None:
    """Raise `InputError` if `paths` hold both an image and a downscaled copy of it under a matching name."""
    groups = defaultdict(list)
    for path in paths:
        groups[_STEM_SUFFIX.sub("", path.stem).casefold()].append(path)
    for group in (group for group in groups.values() if len(group) > 1):
        by_size: dict[tuple[int, ...], Path] = {}
        for path in group:
            with suppress(InputError):  # The caller reports a corrupt file when it reads it.
                by_size.setdefault(_read_size(path), path)
        for (small_size, small), (large_size, large) in permutations(by_size.items(), 2):
            scale = round(large_size[0] / small_size[0])
            if scale > 1 and _is_downscaled_size(small_size, large_size, scale) and _is_same_scene(small, large):
                raise InputError(
                    f"{small} is a copy of {large} at 1/{scale} of its size, and would be used as ground truth. Pass "
                    "the high-resolution directory alone, and the other one as --low-resolution."
                )


def _get_pair_key(path: Path, root: Path) -> tuple[str, ...]:
    directories = [part for part in path.parent.relative_to(root).parts if not _SCALE_DIRECTORY.fullmatch(part)]
    return tuple(part.casefold() for part in (*directories, _STEM_SUFFIX.sub("", path.stem)))


def _read_size(path: Path) -> tuple[int, ...]:
    """Return the longer and the shorter dimension, which EXIF orientation does not change."""
    try:
        with Image.open(path) as image:
            size = image.size
    except (OSError, Image.DecompressionBombError):  # The full reader knows more formats, and names the cause.
        size = read_rgb(path).shape[:2]
    return tuple(sorted(size, reverse=True))


def _format_size(size: Sequence[int]) -> str:
    return "×".join(map(str, size))


def _is_downscaled_size(small: Sequence[int], large: Sequence[int], scale: int) -> bool:
    return all(abs(length * scale - expected) < scale for length, expected in zip(small, large, strict=True))


def _is_same_scene(first: Path, second: Path) -> bool:
    thumbnails = [cv2.resize(read_rgb(path), (16, 16), interpolation=cv2.INTER_AREA) for path in (first, second)]
    return float(cv2.matchTemplate(thumbnails[0], thumbnails[1], cv2.TM_CCOEFF_NORMED)[0, 0]) > _MIN_CORRELATION
