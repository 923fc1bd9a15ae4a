"""Selecting the frames of `start` and `duration`."""

from collections.abc import Iterator
from fractions import Fraction

import av

from sdk.video.filters.base import Clip

_ROUNDING_SECONDS = Fraction(1, 2000)
"""Matroska rounds timestamps to milliseconds."""


def trim_clip(clip: Clip, start: Fraction | None, end: Fraction | None) -> tuple[Clip, Fraction]:
    """Return the frames from `start` up to `end` seconds, and the input time that has become zero.

    That is the time of the first frame, unless the video starts more than a frame after `start`.
    """
    lower, upper = (None if time is None else (time - _ROUNDING_SECONDS) / clip.time_base for time in (start, end))
    # The input ends by itself soon after `end`. Reading on until then delivers the last audio of a live input.
    frames = (
        frame
        for frame in clip.frames
        if (lower is None or (frame.pts or 0) >= lower) and (upper is None or (frame.pts or 0) < upper)
    )
    trimmed = clip.replace_frames(frames, f"start={float(start or 0):g} and duration")
    if start is None:
        return trimmed, Fraction(0)
    origin = trimmed.first.pts or 0
    if origin * clip.time_base - start > 1 / clip.frame_rate:
        origin = round(start / clip.time_base)

    def shift_frames() -> Iterator[av.VideoFrame]:
        for frame in trimmed.frames:
            frame.pts = (frame.pts or 0) - origin
            yield frame

    return trimmed.replace_frames(shift_frames(), "start"), origin * clip.time_base
