"""Measures the halo: the smallest overlap at which a tile's result equals that of the whole image."""

from collections.abc import Sequence

import numpy as np

from sdk.conversion.samples import crop_or_pad
from sdk.conversion.stage_runner import StageFunctions, run_stages
from sdk.models.architectures import StageName
from sdk.models.manifest import SizeConstraints

_TOLERANCE = 0.25 / 255
"""A quarter of the documented tolerance of one code value, as other images can be worse than the samples."""
_HALO_LIMITS = (40, 160)
"""Most networks need under the first. The second takes larger images to measure; the paper's RDN can reach 131."""
_SHIFT, _MIN_VALID_SIZE = 15, 8
_BLENDED_HALO = 32


def measure_halos(
    stages: StageFunctions, images: Sequence[np.ndarray], constraints: SizeConstraints
) -> tuple[dict[StageName, int], bool]:
    """Return each stage's halo, including that of earlier stages, and whether tiles must be blended instead."""
    if constraints.fixed:
        max_halo = min(constraints.fixed) // 4
        halos = _measure_halos_at_size(stages, images, constraints, constraints.fixed, max_halo)
        return halos or dict.fromkeys(stages, max_halo), halos is None
    for max_halo in () if _has_global_receptive_field(stages, images[-1], constraints) else _HALO_LIMITS:
        length = constraints.round_up(
            max(2 * (max_halo + _MIN_VALID_SIZE) + _round_up(_SHIFT, constraints), *images[0].shape[2:])
        )
        if halos := _measure_halos_at_size(
            stages, images if max_halo == _HALO_LIMITS[0] else images[:3], constraints, (length, length), max_halo
        ):
            return halos, False
    return dict.fromkeys(stages, _BLENDED_HALO), True


def _round_up(length: int, constraints: SizeConstraints) -> int:
    return -(-length // constraints.multiple) * constraints.multiple


def _has_global_receptive_field(stages: StageFunctions, image: np.ndarray, constraints: SizeConstraints) -> bool:
    """Return whether one end of a strip's output depends on the other end of its input."""
    length = 2 * _HALO_LIMITS[-1] + 2 * _MIN_VALID_SIZE
    strip = crop_or_pad(image, (4 * _MIN_VALID_SIZE, length), constraints)
    changed = strip.copy()
    changed[..., _HALO_LIMITS[-1] + 2 * _MIN_VALID_SIZE :] = strip.mean() < 0.5
    before, after = run_stages(stages, strip), run_stages(stages, changed)
    return any(np.abs(before[stage] - after[stage])[..., :_MIN_VALID_SIZE].max() > _TOLERANCE / 4 for stage in stages)


def _measure_halos_at_size(
    stages: StageFunctions,
    images: Sequence[np.ndarray],
    constraints: SizeConstraints,
    size: tuple[int, int],
    max_halo: int,
) -> dict[StageName, int] | None:
    """Compare two diagonally shifted tiles where they overlap. Return `None` if a halo exceeds `max_halo`."""
    shift = _round_up(min(_SHIFT, max_halo), constraints)
    halos = dict.fromkeys(stages, 0)
    for image in images:
        padded = crop_or_pad(image, (size[0] + shift, size[1] + shift), SizeConstraints())
        first, second = (
            run_stages(stages, padded[..., :-shift, :-shift]),
            run_stages(stages, padded[..., shift:, shift:]),
        )
        for stage in stages:
            scale = first[stage].shape[2] // size[0]
            offset = scale * shift
            errors = np.abs(first[stage][0, :, offset:, offset:] - second[stage][0, :, :-offset, :-offset]).max(axis=0)
            rows, columns = np.nonzero(errors > _TOLERANCE)
            edge_distances = np.min([rows, columns, errors.shape[0] - 1 - rows, errors.shape[1] - 1 - columns], axis=0)
            halos[stage] = max(halos[stage], -(-(int(edge_distances.max(initial=-1)) + 1) // scale))
            if halos[stage] > max_halo:
                return None
    return halos
