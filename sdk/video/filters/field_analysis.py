"""Telling progressive, interlaced and telecined video apart by its content.

Three measures compare each frame with its predecessor:

- Combing. Motion between two fields puts energy at the vertical Nyquist frequency. It is measured on the difference of
  the frames, where static stripes cancel, and relative to a lower frequency, where edges and noise are as strong.
- Field order. A field fits the opposite field of the previous frame better if it follows that field directly.
- Repeated fields. 3:2 pulldown repeats one top and one bottom field in every five frames.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import av
import cv2
import numpy as np

from sdk.adapters.pyav import view_plane

FieldOrder = Literal["tff", "bff"]
ScanType = Literal["progressive", "interlaced", "telecined", "soft-telecined", "field-shifted"]

WINDOW_LENGTH = 24
"""The number of consecutive frames that one decision uses."""
PULLDOWN_PERIOD = 5

_COLUMN_COUNT, _MIN_COLUMN_STEP = 120, 4
"""Columns are averaged, which saves time and keeps fine moving detail from looking like noise. All rows are needed."""
_MOTION_THRESHOLD = 8
"""In 8-bit code values."""
_MOTION_LEVELS = ((_MOTION_THRESHOLD, 0.015), (24, 0.0005))
"""A frame moves if, for either pair, that fraction of it changes by that much. Less is compression noise."""
_MIN_MOVING_PIXELS = 6
_UNFLAGGED_LIMITS, _FLAGGED_LIMITS = (0.2, 1.1), (0.07, 0.8)
"""The margin between the two field orders and the comb ratio above which a frame is combed, by its interlace flag.

The comb ratio is 0.1 to 0.7 for progressive video, 1 for noise, and 1 to 60 for interlaced video in motion.
"""
_MIN_UNORDERED_COMB_RATIO, _MIN_ORDERED_COMB_RATIO = 1.5, 0.4
"""The limits if the field order is unclear, and if only interlacing explains it. Fine detail lowers the ratio."""
_MIN_SUSPECT_COMB_RATIO = 0.5
_MAX_PAIRING_RATIO = 1.5
_MAX_REPEAT_RATIO = 0.2
_Offsets = tuple[Sequence[int], Sequence[int]]
_FILM_OFFSETS, _ANIMATION_OFFSETS = ([0], [2]), ([0, 1], [1, 2])
"""The frames of a pulldown cycle that repeat their first field, and their second. Animation also holds its images."""
_BLOCK_HEIGHT = 8
_ROWS = np.arange(_BLOCK_HEIGHT)
_COMB_KERNELS = (
    np.sin(np.pi * (_ROWS + 0.5) / _BLOCK_HEIGHT)
    * np.array([np.cos(np.pi * _ROWS), np.cos(0.625 * np.pi * _ROWS), np.sin(0.625 * np.pi * _ROWS)])
).astype(np.float32)
"""Windowed Fourier bases: the Nyquist frequency, then the two phases of 5/8 of it."""


@dataclass(frozen=True)
class Cadence:
    """How the fields of a video relate to its images."""

    scan_type: ScanType
    field_order: FieldOrder | None = None
    """`None` stands for the frames' flags."""


PROGRESSIVE = Cadence("progressive")


@dataclass(frozen=True)
class Observation:
    """The measures of one frame."""

    is_flagged: bool
    has_pulldown_flag: bool
    is_moving: bool = False
    is_combed: bool = False
    is_progressive: bool = False
    """Whether it is free of combing, and its fields fit each other better than those of the previous frame."""
    matches_previous: bool = False
    """Whether one field fits the previous frame much better than its own."""
    field_order: FieldOrder | None = None
    """Without `is_combed` it is weak evidence, as vertical motion in progressive video can mimic it."""
    repeated_field: Literal["top", "bottom"] | None = None


class FieldAnalyzer:
    """Measures consecutive frames."""

    def __init__(self) -> None:
        self._previous: tuple[np.ndarray, np.ndarray] | None = None

    def observe(self, frame: av.VideoFrame) -> Observation:
        """Compare `frame` with the frame of the previous call."""
        flags = frame.interlaced_frame, frame.repeat_pict == 1
        luma = sample_luma(frame, _COLUMN_COUNT)
        neighbors = (luma[:-2] + luma[2:]) / 2  # For each inner row, the prediction from the other field.
        previous, self._previous = self._previous, (luma, neighbors)
        if previous is None or previous[0].shape != luma.shape or len(luma) < _BLOCK_HEIGHT:
            return Observation(*flags)
        difference = luma - previous[0]
        row_energies = np.einsum("ij,ij->i", difference, difference)
        repeated_field = _find_repeated_field(row_energies[::2].sum(), row_energies[1::2].sum(), luma.size)
        if not has_motion(difference):
            return Observation(*flags, repeated_field=repeated_field)
        is_changed = np.abs(difference) > _MOTION_THRESHOLD
        weights = (is_changed[:-2] | is_changed[1:-1] | is_changed[2:]).astype(np.float32)

        def sum_by_field(residual: np.ndarray) -> tuple[float, float]:
            """The energy in the moving area of the top field and of the bottom field. Inner row 0 is a bottom row."""
            energies = np.einsum("ij,ij->i", residual * weights, residual)
            return float(energies[1::2].sum()), float(energies[::2].sum())

        motion = sum_by_field(difference[1:-1])
        own = sum(sum_by_field(luma[1:-1] - neighbors))
        current, earlier = sum_by_field(luma[1:-1] - previous[1]), sum_by_field(previous[0][1:-1] - neighbors)
        # The misfit of this top field with the previous bottom field, and the reverse, beyond the frame's own misfit.
        # In units of the motion, both are 1 for progressive video; for interlaced video the first field's is 0.
        top, bottom = ((current[field] + earlier[1 - field] - own) / (sum(motion) + 1) for field in (0, 1))
        low, high = sorted((top, bottom))
        is_symmetric = low > 0.25 and low > 0.4 * high
        min_margin, min_ratio = _FLAGGED_LIMITS if frame.interlaced_frame else _UNFLAGGED_LIMITS
        has_order = high - low > max(min_margin, high / 2)
        if not has_order:
            min_ratio = _MIN_UNORDERED_COMB_RATIO
        elif high - low > _UNFLAGGED_LIMITS[0] and not _has_paired_rows(difference):
            min_ratio = _MIN_ORDERED_COMB_RATIO
        comb_ratio = 0 if is_symmetric else compute_comb_ratio(difference)
        # The fields of a progressive frame never fit each other worse than they fit a neighboring frame.
        is_combed = comb_ratio > min_ratio or (low < -0.25 and high > 0.4)
        order: FieldOrder = "tff" if top < bottom else "bff"
        return Observation(
            *flags,
            is_moving=True,
            is_combed=is_combed,
            is_progressive=is_symmetric,
            matches_previous=is_combed and low < -0.75,
            field_order=order if has_order and (is_combed or comb_ratio > _MIN_SUSPECT_COMB_RATIO) else None,
            repeated_field=repeated_field or _find_repeated_field(*motion, 0),
        )


def classify_window(window: Sequence[Observation], min_count: int = 8) -> Cadence | None:
    """Return the cadence of consecutive frames, or `None` if fewer than `min_count` of them agree on one."""
    if sum(observation.has_pulldown_flag for observation in window) >= max(2, len(window) // 3):
        return Cadence("soft-telecined")
    top, bottom = (
        Counter(index % PULLDOWN_PERIOD for index, item in enumerate(window) if item.repeated_field == field)
        for field in ("top", "bottom")
    )
    repeat_pair_count = min(top.total(), bottom.total())
    for offsets, min_repeats in ((_FILM_OFFSETS, max(2, min_count * 5 // 8)), (_ANIMATION_OFFSETS, max(6, min_count))):
        tff_count, bff_count = (
            _count_pulldown_repeats(top, bottom, offsets),
            _count_pulldown_repeats(bottom, top, offsets),
        )
        if repeat_pair_count and max(tff_count, bff_count) >= max(min_repeats, 0.8 * (top.total() + bottom.total())):
            return Cadence("telecined", "tff" if tff_count > bff_count else "bff")
    moving = [observation for observation in window if observation.is_moving]
    combed = [observation for observation in moving if observation.is_combed]
    votes = Counter(observation.field_order for observation in combed if observation.field_order).most_common()
    is_consistent = bool(votes) and votes[0][1] >= max(0.8 * sum(count for _, count in votes), min_count * 3 / 4)
    majority_order = votes[0][0] if is_consistent else None
    is_pulldown_like = repeat_pair_count >= max(3, len(window) / 10)  # Telecine with a break in its cadence.
    if len(combed) >= max(min_count, len(moving) / 2) and not is_pulldown_like:
        if majority_order and sum(observation.matches_previous for observation in combed) >= 0.7 * len(combed):
            return Cadence("field-shifted", majority_order)
        # Fast motion hides the field order, which the flags then give.
        if majority_order or sum(observation.is_flagged for observation in combed) >= 0.8 * len(moving):
            return Cadence("interlaced", majority_order)
    progressive_count = sum(observation.is_progressive for observation in moving)
    if progressive_count >= max(1.5 * min_count, 0.75 * len(moving)) and len(combed) <= 1 and not (top and bottom):
        return PROGRESSIVE
    return None


def confirm_interlace_flags(observations: Sequence[Observation]) -> Cadence | None:
    """For frames that `classify_window` leaves open: interlaced, if the flags and nearly all weak evidence agree."""
    moving = [observation for observation in observations if observation.is_moving]
    votes = Counter(observation.field_order for observation in moving if observation.is_flagged)
    order, count = votes.most_common(1)[0] if votes else (None, 0)
    return Cadence("interlaced", order) if order and count >= max(8, 0.9 * len(moving)) else None


def _count_pulldown_repeats(first: Counter[int], second: Counter[int], offsets: _Offsets) -> int:
    """Return how many repeats of the first and the second field, counted by phase, fit one phase of 3:2 pulldown."""
    return max(
        sum(first[(phase + offset) % PULLDOWN_PERIOD] for offset in offsets[0])
        + sum(second[(phase + offset) % PULLDOWN_PERIOD] for offset in offsets[1])
        for phase in range(PULLDOWN_PERIOD)
    )


def _find_repeated_field(top: float, bottom: float, min_energy: float) -> Literal["top", "bottom"] | None:
    """`top` and `bottom` are the energies of the fields' changes."""
    if max(top, bottom) <= min_energy / 4 or min(top, bottom) > _MAX_REPEAT_RATIO * max(top, bottom):
        return None
    return "top" if top < bottom else "bottom"


def _has_paired_rows(difference: np.ndarray) -> bool:
    """Whether edges favor even or odd rows, as in line-doubled video. Vertical motion then mimics a field order."""
    steps = np.diff(difference, axis=0)
    energies = np.einsum("ij,ij->i", steps, steps)
    low, high = sorted((energies[::2].mean(), energies[1::2].mean()))
    return bool(high > _MAX_PAIRING_RATIO * low)


def has_motion(difference: np.ndarray) -> bool:
    """Whether the difference of two results of `sample_luma` is more than compression noise."""
    change = np.abs(difference)
    return any(
        np.count_nonzero(change > threshold) >= max(_MIN_MOVING_PIXELS, fraction * change.size)
        for threshold, fraction in _MOTION_LEVELS
    )


def compute_comb_ratio(luma: np.ndarray) -> float:
    """Return the energy at the vertical Nyquist frequency over that at a lower frequency."""
    blocks = luma[: len(luma) // _BLOCK_HEIGHT * _BLOCK_HEIGHT].reshape(-1, _BLOCK_HEIGHT, luma.shape[1])
    blocks = blocks - blocks.mean(axis=1, keepdims=True)
    responses = _COMB_KERNELS @ blocks
    nyquist, cosine, sine = np.einsum("ikj,ikj->k", responses, responses)
    return float(nyquist / (cosine + sine + 1))


def sample_luma(frame: av.VideoFrame, column_count: int) -> np.ndarray:
    """Return an even number of rows and about `column_count` averaged columns of luma, in 8-bit code values."""
    if not frame.format.name.startswith(("yuv4", "yuvj", "yuva", "nv")) or frame.format.is_big_endian:
        frame = frame.reformat(format="gray")
    bits = frame.format.components[0].bits
    luma = view_plane(frame.planes[0], np.dtype(np.uint8 if bits == 8 else np.uint16))[..., 0]
    step = max(_MIN_COLUMN_STEP, frame.width // column_count)
    size = max(1, frame.width // step), max(1, frame.height // 2 * 2)
    samples = cv2.resize(luma[: size[1], : size[0] * step], size, interpolation=cv2.INTER_AREA).astype(np.float32)
    return samples if bits == 8 else samples / 2 ** (bits - 8)
