"""Rebuilding progressive frames from fields that telecine has paired wrongly.

FFmpeg's `fieldmatch` takes only 8 bits, and aborts the process when it is given deeper frames as a second input.
"""

from collections.abc import Iterable, Iterator

import av
import numpy as np

from sdk.video.filters.ffmpeg import FilterGraph
from sdk.video.filters.field_analysis import FieldOrder, compute_comb_ratio, has_motion, sample_luma

_COLUMN_COUNT = 240
_MIN_RESIDUAL_COMB_RATIO = 2


def match_fields(frames: Iterable[av.VideoFrame], order: FieldOrder) -> Iterator[av.VideoFrame]:
    """Pair each first field with the second field of its own or the previous frame, whichever fits better.

    A frame that stays combed, as at an edit, is deinterlaced. All `frames` have the same size and format.
    """
    second_field = slice(int(order == "tff"), None, 2)
    previous: tuple[av.VideoFrame, np.ndarray, np.ndarray] | None = None
    unflag = None
    for frame in frames:
        unflag = unflag or FilterGraph("setfield=prog", frame)
        (result,) = unflag.filter_frame(frame)
        luma = result_luma = sample_luma(frame, _COLUMN_COUNT)
        if previous:
            previous_frame, previous_luma, previous_result_luma = previous
            woven_luma = luma.copy()
            woven_luma[second_field] = previous_luma[second_field]
            if _compute_misfit(woven_luma) < _compute_misfit(luma):
                _copy_rows(previous_frame, result, second_field)
                result_luma = woven_luma
            difference = result_luma - previous_result_luma
            is_combed = has_motion(difference) and compute_comb_ratio(difference) > _MIN_RESIDUAL_COMB_RATIO
            is_combed = is_combed and compute_comb_ratio(result_luma) > 1  # Else the previous frame has the combing.
        else:
            is_combed = compute_comb_ratio(luma) > _MIN_RESIDUAL_COMB_RATIO
        if is_combed:
            graph = FilterGraph(f"estdif=mode=frame:parity={order},format={frame.format.name}", result)
            (result,) = graph.filter_frames([result])
            result.time_base, result.pts, result.duration = frame.time_base, frame.pts, frame.duration
            result_luma = sample_luma(result, _COLUMN_COUNT)
        previous = frame, luma, result_luma
        yield result


def _compute_misfit(luma: np.ndarray) -> float:
    """Return the energy of a vertical high-pass filter."""
    residual = np.diff(luma, 4, axis=0)
    return float(np.einsum("ij,ij->", residual, residual))


def _copy_rows(source: av.VideoFrame, target: av.VideoFrame, rows: slice) -> None:
    target.make_writable()
    for planes in zip(source.planes, target.planes, strict=True):
        width = min(abs(plane.line_size) for plane in planes)
        source_rows, target_rows = (
            np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:: np.sign(plane.line_size), :width]
            for plane in planes
        )
        target_rows[rows] = source_rows[rows]
