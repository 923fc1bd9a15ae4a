"""Applying the crop and the rotation that a container specifies."""

import struct
from collections.abc import Sequence

from sdk.video.filters.base import Clip
from sdk.video.filters.ffmpeg import run_graph

_TRANSPOSITIONS = {
    (True, False): "clock",
    (False, True): "cclock",
    (True, True): "cclock_flip",
    (False, False): "clock_flip",
}
"""By whether the elements 1 and 3 of the display matrix are positive."""


def crop_clip(clip: Clip, side_data: bytes) -> Clip:
    """Apply FFmpeg's `frame_cropping` side data, which comes from MP4's `clap` box or Matroska's `PixelCrop`."""
    top, bottom, left, right = struct.unpack("<4I", side_data)
    if not (left + right < clip.first.width and top + bottom < clip.first.height):
        return clip
    description = f"crop=iw-{left + right}:ih-{top + bottom}:{left}:{top}:exact=1"
    return clip.replace_frames(run_graph(description, clip.frames, clip.frame_rate), "the container's crop")


def is_transposed(display_matrix: Sequence[int] | None) -> bool:
    """Whether a player swaps the width and the height."""
    return display_matrix is not None and abs(display_matrix[1]) > abs(display_matrix[0])


def rotate_clip(clip: Clip, display_matrix: Sequence[int]) -> Clip:
    """Turn the frames as a player would, to the nearest multiple of 90 degrees."""
    if is_transposed(display_matrix):
        description = f"transpose={_TRANSPOSITIONS[display_matrix[1] > 0, display_matrix[3] > 0]}"
        pixel_aspect = 1 / clip.pixel_aspect
    else:
        flips = ["hflip"] * (display_matrix[0] < 0) + ["vflip"] * (display_matrix[4] < 0)
        description, pixel_aspect = ",".join(flips) or "null", clip.pixel_aspect
    frames = run_graph(description, clip.frames, clip.frame_rate)
    return clip.replace_frames(frames, "rotation", pixel_aspect=pixel_aspect)
