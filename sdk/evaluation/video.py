"""Scores upscaling methods on the first frames of a video."""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path

import numpy as np

from sdk.errors import InputError
from sdk.evaluation.dataset import validate_min_size
from sdk.evaluation.images import EvaluationResult, UpscaleFunction, average_metrics, compute_metrics
from sdk.imaging import metrics
from sdk.imaging.codecs import apply_h264
from sdk.imaging.resize import crop_to_multiple, resize_bicubic
from sdk.video.source import open_clip


def evaluate_video(
    path: Path, methods: Mapping[str, UpscaleFunction], scale: int, frame_count: int, crf: int | None = None
) -> EvaluationResult:
    """Downsample up to `frame_count` frames, encode them with H.264 if `crf` is given, upscale them and score them.

    The result has the mean scores, and the images of the last frame. It has `flicker` if any pixels are static.
    """
    # The video is decoded twice, so that only the low-resolution frames are held in memory.
    inputs = [resize_bicubic(frame, 1 / scale) for frame in _decode_ground_truth(path, scale, frame_count)]
    inputs = inputs if crf is None else apply_h264(inputs, crf=str(crf))
    frame_scores, difference_sums = [], dict.fromkeys(methods, 0.0)
    static_pixel_count, previous = 0, None
    for low_resolution, ground_truth in zip(inputs, _decode_ground_truth(path, scale, frame_count), strict=True):
        results = {label: method(low_resolution) for label, method in methods.items()}
        frame_scores.append({label: compute_metrics(result, ground_truth, scale) for label, result in results.items()})
        if previous:
            is_static = metrics.compute_static_mask(previous.ground_truth, ground_truth)
            static_pixel_count += int(is_static.sum())
            for label, result in results.items():
                difference = metrics.compute_frame_difference(previous.results[label], result)
                difference_sums[label] += float(difference[is_static].sum())
        previous = EvaluationResult(ground_truth, results, {})
    assert previous
    mean_scores = average_metrics(frame_scores)
    if static_pixel_count:
        for label, scores in mean_scores.items():
            scores["flicker"] = difference_sums[label] / static_pixel_count
    return EvaluationResult(previous.ground_truth, previous.results, mean_scores)


def _decode_ground_truth(path: Path, scale: int, frame_count: int) -> Iterator[np.ndarray]:
    """Yield RGB frames, cropped so that their downsampled dimensions are even, as H.264 in 4:2:0 requires."""
    with open_clip(path) as clip:
        size = clip.first.height, clip.first.width
        validate_min_size(path, size)
        for index, frame in enumerate(islice(clip.frames, frame_count)):
            if (frame.height, frame.width) != size:
                raise InputError(f"{path} changes its frame size after {index} frames. Pass --frames {index}.")
            yield crop_to_multiple(frame.to_ndarray(format="rgb24"), 2 * scale)
