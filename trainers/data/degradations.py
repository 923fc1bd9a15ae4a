"""Degraded versions of the training images. Codecs run on the host, so the versions are computed once and cached."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from engines.utils.files import hash_bytes
from sdk.imaging.degradations import degrade_image
from sdk.utils.progress import create_progress_bar
from trainers.data.cache import PackedArrays, load_or_compute_arrays
from trainers.data.dataset import DatasetSplits
from trainers.data.parallel import map_in_workers
from trainers.options import DegradationOptions


def load_degraded_images(dataset: DatasetSplits, options: DegradationOptions) -> PackedArrays:
    """Return a versions × height × width × 3 array for each training image."""

    def compute_arrays() -> Iterator[np.ndarray]:
        indexes = range(len(dataset.images.arrays))
        results = map_in_workers(partial(_degrade_versions, dataset, options), indexes, dataset.worker_count)
        with create_progress_bar() as progress:
            yield from progress.track(results, len(indexes), description="degrading")

    settings = options.model_dump_json(exclude={"probability", "synthetic_probability"})
    name = f"degraded_x{dataset.scale}_{hash_bytes(settings.encode())[:8]}"
    return load_or_compute_arrays(dataset.cache_directory, name, dataset.cache_key, compute_arrays)


def _degrade_versions(dataset: DatasetSplits, options: DegradationOptions, index: int) -> np.ndarray:
    image, rng = dataset.images.arrays[index], np.random.default_rng(index)
    profile = options.synthetic_profile if dataset.is_synthetic(index) else options.profile
    return np.stack([degrade_image(image, dataset.scale, profile, rng) for _ in range(options.versions)])
