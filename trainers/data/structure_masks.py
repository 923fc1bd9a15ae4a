"""Structural pixels: those near a curve of the deterministic result that the ground truth has too."""

import logging
from collections.abc import Callable, Iterator, Sequence

import cv2
import numpy as np
import torch
from torch import Tensor

from sdk.imaging.resize import downsample_plane
from sdk.utils.progress import create_progress_bar
from trainers.data.batches import to_image, to_tensor
from trainers.data.cache import PackedArrays, load_or_compute_arrays
from trainers.data.curves import find_curves
from trainers.data.dataset import DatasetSplits
from trainers.data.parallel import map_in_workers

log = logging.getLogger(__name__)

_SQUARED_DISTANCE = 4
"""δa"""
_MIN_CLOSE_FRACTION = 0.8
"""δb"""
_NEIGHBORHOOD = 5


def match_curves(
    curves: Sequence[np.ndarray], reference_curves: Sequence[np.ndarray], shape: tuple[int, ...]
) -> list[np.ndarray]:
    """Equations 7 and 8: return the `curves` that have most of their points close to any of `reference_curves`."""
    y, x = np.ogrid[-_SQUARED_DISTANCE : _SQUARED_DISTANCE + 1, -_SQUARED_DISTANCE : _SQUARED_DISTANCE + 1]
    is_close = cv2.dilate(_draw_curves(reference_curves, shape), (y**2 + x**2 < _SQUARED_DISTANCE).astype(np.uint8)) > 0
    return [curve for curve in curves if is_close[curve[:, 1], curve[:, 0]].mean() > _MIN_CLOSE_FRACTION]


def compute_structure_mask(deterministic: np.ndarray, ground_truth: np.ndarray) -> np.ndarray:
    """Return an H×W uint8 mask: 255 on structure, 0 elsewhere."""
    shape = ground_truth.shape[:2]
    curves = match_curves(find_curves(deterministic), find_curves(ground_truth), shape)
    return cv2.dilate(_draw_curves(curves, shape), np.ones((_NEIGHBORHOOD, _NEIGHBORHOOD), np.uint8))


def load_structure_masks(
    dataset: DatasetSplits,
    indexes: Sequence[int],
    network: Callable[[Tensor], Tensor],
    checksum: str,
    device: torch.device,
) -> PackedArrays:
    """Return a mask for each training image in `indexes`, under the deterministic `network` with that `checksum`."""

    def upscale_image(index: int) -> tuple[np.ndarray, np.ndarray]:
        ground_truth = dataset.images.arrays[index]
        if dataset.low_resolution:
            low_resolution = dataset.low_resolution.arrays[index]
        else:
            low_resolution = downsample_plane(ground_truth.astype(np.float32), dataset.scale).round().clip(0, 255)
        return to_image(network(to_tensor([low_resolution], device))[0]), ground_truth

    def compute_arrays() -> Iterator[np.ndarray]:
        log.info("Computing structure masks for %d images", len(indexes))
        with create_progress_bar() as progress, torch.no_grad():
            masks = map_in_workers(_compute_mask_of_pair, map(upscale_image, indexes), dataset.worker_count)
            yield from progress.track(masks, len(indexes), description="structure masks")

    key = dataset.cache_key, list(indexes), checksum
    return load_or_compute_arrays(dataset.cache_directory, f"masks_x{dataset.scale}", key, compute_arrays)


def _compute_mask_of_pair(images: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    return compute_structure_mask(*images)


def _draw_curves(curves: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    canvas = np.zeros(shape, np.uint8)
    for curve in curves:
        canvas[curve[:, 1], curve[:, 0]] = 255
    return canvas
