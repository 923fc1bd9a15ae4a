"""A directory of images as cached training and validation splits."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from engines.utils.files import hash_bytes, hash_file
from sdk.errors import InputError
from sdk.image_io.discovery import find_images
from sdk.image_io.pairs import match_image_pairs, read_image_pair, validate_ground_truth_paths
from sdk.image_io.reader import read_rgb
from sdk.imaging.resize import make_lr_hr_pair
from sdk.utils.progress import create_progress_bar
from trainers.data.cache import PackedArrays, load_or_compute_arrays
from trainers.data.parallel import map_in_workers
from trainers.data.synthetic_images import render_synthetic_image
from trainers.options import DataOptions

log = logging.getLogger(__name__)

DETAIL_STRIDE = 24
"""Ground-truth pixels for each entry of a detail map. Every scale divides it."""
_MAX_DETAIL, _DETAIL_RESOLUTION = 12, 20
_VALIDATION_SIZE = 512
_MIN_SIZE = 64

type _Source = tuple[Path, ...]
"""A ground-truth path and, in paired data, a low-resolution one."""


@dataclass(frozen=True)
class ImagePair:
    low_resolution: np.ndarray
    ground_truth: np.ndarray


@dataclass(frozen=True)
class DatasetSplits:
    scale: int
    images: PackedArrays
    """The training split's ground truth, with the generated images last."""
    detail_maps: list[np.ndarray]
    synthetic_count: int
    low_resolution: PackedArrays | None
    """In paired data, the input for each of `images`."""
    validation: list[ImagePair]
    key: str
    """Identifies the files and the split."""
    cache_key: str
    """Identifies `images`."""
    cache_directory: Path
    worker_count: int | None

    def is_synthetic(self, index: int) -> bool:
        """Return whether `images.arrays[index]` is generated."""
        return index >= len(self.detail_maps) - self.synthetic_count

    def select_indexes(self, count: int | None) -> list[int]:
        """Return the indexes of `count` evenly spaced training images, or of all."""
        total = len(self.detail_maps)
        return np.linspace(0, total - 1, min(count or total, total)).round().astype(int).tolist()


def load_dataset(
    directory: Path,
    options: DataOptions,
    scale: int,
    cache_directory: Path,
    worker_count: int | None = 0,
    low_resolution_directory: Path | None = None,
) -> DatasetSplits:
    """Read, split and cache the images in `directory`, paired with those in `low_resolution_directory` if given."""
    is_paired = low_resolution_directory is not None
    sources = _list_sources(directory, low_resolution_directory, scale)
    validation_count = max(1, min(options.validation_pictures, len(sources) // 10))
    remaining = iter(sources.values())
    validation = list(_read_validation_pairs(remaining, validation_count, scale))
    training = list(remaining)
    synthetic_count = (
        0 if is_paired or not options.synthetic.probability else min(options.synthetic.images, len(training))
    )

    def compute_arrays() -> Iterator[np.ndarray]:
        read = partial(_read_training_pair, scale) if is_paired else partial(_read_training_image, options.zooms)
        usable = []
        with create_progress_bar() as progress:
            results = progress.track(map_in_workers(read, training, worker_count), len(training), description="reading")
            for source, arrays in zip(training, results, strict=True):
                usable += [source] if arrays else []
                yield from arrays
        if not usable:
            raise InputError(f"Too few of the images in {directory} are usable for training. Add more.")
        backgrounds = [(index, usable[index % len(usable)][0]) for index in range(synthetic_count)]
        for arrays in map_in_workers(_render_training_image, backgrounds, worker_count):
            yield from arrays

    cache_key = hash_bytes(
        repr((list(sources), is_paired and scale, options.zooms, validation_count, synthetic_count)).encode()
    )
    packed = load_or_compute_arrays(cache_directory, "images", cache_key, compute_arrays)
    stride = 3 if is_paired else 2
    fields = [packed.select(range(start, len(packed.arrays), stride)) for start in range(stride)]
    return DatasetSplits(
        scale=scale,
        images=fields[0],
        detail_maps=fields[1].arrays,
        synthetic_count=synthetic_count,
        low_resolution=fields[2] if is_paired else None,
        validation=validation,
        key=hash_bytes(repr((list(sources), scale, options.zooms, options.validation_pictures)).encode()),  # Stored.
        cache_key=cache_key,
        cache_directory=cache_directory,
        worker_count=worker_count,
    )


def _list_sources(directory: Path, low_resolution_directory: Path | None, scale: int) -> dict[str, _Source]:
    """Keyed and ordered by content: the split survives moves and renames, and no copy of an image is in both."""
    sources: Sequence[_Source]
    if low_resolution_directory:
        sources = match_image_pairs(directory, low_resolution_directory, scale)
    else:
        paths = find_images(directory)
        validate_ground_truth_paths(paths)
        sources = [(path,) for path in paths]
    by_content: dict[str, _Source] = dict(sorted(("".join(map(hash_file, source)), source) for source in sources))
    if len(by_content) < 2:
        raise InputError(f"{directory} holds one distinct image. Expected two or more, as one is for validation.")
    return by_content


def _read_usable_image(path: Path) -> np.ndarray | None:
    try:
        image = read_rgb(path)
    except InputError as error:
        log.warning("Skipped: %s", error)
        return None
    if min(image.shape[:2]) < _MIN_SIZE:
        log.warning("Skipped: %s is %d×%d; the minimum is %d pixels a side.", path, *image.shape[1::-1], _MIN_SIZE)
        return None
    return image


def _read_validation_pairs(sources: Iterator[_Source], count: int, scale: int) -> Iterator[ImagePair]:
    """Consume `sources` until `count` were usable, and yield their central crops."""

    def crop_center(image: np.ndarray, factor: int) -> np.ndarray:
        size = _VALIDATION_SIZE // scale
        top, left = (max(length // factor - size, 0) // 2 * factor for length in image.shape[:2])
        return image[top : top + size * factor, left : left + size * factor].copy()

    while count and (source := next(sources, None)):
        if len(source) == 2:
            low_resolution, ground_truth = read_image_pair(source[0], source[1], scale)
            yield ImagePair(crop_center(low_resolution, 1), crop_center(ground_truth, scale))
        elif (image := _read_usable_image(source[0])) is not None:
            yield ImagePair(*make_lr_hr_pair(crop_center(image, scale), scale))
        else:
            continue
        count -= 1


def _read_training_image(zooms: Sequence[float], source: _Source) -> list[np.ndarray]:
    if (image := _read_usable_image(source[0])) is None:
        return []
    arrays = []
    for zoom in zooms:
        size = [math.ceil(length * zoom) for length in image.shape[1::-1]]
        resized = np.asarray(Image.fromarray(image).resize((size[0], size[1]), Image.Resampling.BICUBIC))
        width, height = (length - length % DETAIL_STRIDE for length in size)
        if width and height:
            arrays += [resized[:height, :width], _compute_detail_map(resized[:height, :width])]
    return arrays


def _read_training_pair(scale: int, source: _Source) -> list[np.ndarray]:
    low_resolution, ground_truth = read_image_pair(source[0], source[1], scale)
    return [ground_truth, _compute_detail_map(ground_truth), low_resolution]


def _render_training_image(task: tuple[int, Path]) -> list[np.ndarray]:
    image = render_synthetic_image(read_rgb(task[1]), np.random.default_rng(task[0]))
    return [image, _compute_detail_map(image)]


def _compute_detail_map(image: np.ndarray) -> np.ndarray:
    """Return a positive uint8 weight for each block: the high-frequency energy in a patch around it, capped."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    detail = cv2.absdiff(gray, cv2.blur(gray, (5, 5))).astype(np.float32)
    size = [math.ceil(length / DETAIL_STRIDE) for length in gray.shape[::-1]]
    blocks = cv2.blur(cv2.resize(detail, size, interpolation=cv2.INTER_AREA), (5, 5))
    return (_DETAIL_RESOLUTION * (blocks.clip(max=_MAX_DETAIL) + 0.5)).astype(np.uint8)
