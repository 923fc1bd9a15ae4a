"""Scores upscaling methods on images."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import cv2
import numpy as np

from sdk.evaluation.dataset import Dataset, Sample
from sdk.imaging import metrics
from sdk.imaging.resize import crop_to_multiple

UpscaleFunction = Callable[[np.ndarray], np.ndarray]
Scores = dict[str, float]
"""By the name of the metric."""
BatchMetric = Callable[[Iterable[np.ndarray], np.ndarray], list[float]]
"""Scores several results against one ground truth, whose features it computes once."""

_MIN_LPIPS_SIDE_LENGTH = 16
"""VGG-16 pools four times before the last feature map of LPIPS."""


@dataclass(frozen=True)
class EvaluationResult:
    """The result and the scores of each method, by its label."""

    ground_truth: np.ndarray
    results: dict[str, np.ndarray]
    scores: dict[str, Scores]


def evaluate_image(
    dataset: Dataset,
    sample: Sample,
    methods: Mapping[str, UpscaleFunction],
    batch_metrics: Mapping[str, BatchMetric] | None = None,
) -> EvaluationResult:
    """Upscale the input of `sample` by each method, and score the results."""
    low_resolution, ground_truth = dataset.load_pair(sample)
    results = {label: method(low_resolution) for label, method in methods.items()}
    scores = {label: compute_metrics(result, ground_truth, dataset.scale) for label, result in results.items()}
    for key, metric in (batch_metrics or {}).items():
        for label, value in zip(results, metric(results.values(), ground_truth), strict=True):
            scores[label][key] = value
    if dataset.options.jpeg_quality:
        for label, result in results.items():
            scores[label]["blocks"] = metrics.measure_blockiness(result, dataset.scale)
    return EvaluationResult(ground_truth, results, scores)


def evaluate_dataset(
    dataset: Dataset, methods: Mapping[str, UpscaleFunction], batch_metrics: Mapping[str, BatchMetric] | None = None
) -> dict[str, Scores]:
    """Return the mean scores of each method."""
    return average_metrics(evaluate_image(dataset, sample, methods, batch_metrics).scores for sample in dataset.samples)


def compute_metrics(result: np.ndarray, ground_truth: np.ndarray, scale: int) -> Scores:
    """Return the scores that every evaluation reports."""
    return {
        "psnr": metrics.compute_psnr(result, ground_truth, scale),
        "ssim": metrics.compute_ssim(result, ground_truth, scale),
        "laplacian": metrics.compute_laplacian_ratio(result, ground_truth),
        "grid": metrics.measure_checkerboard(result, scale),
        "edge_sharpness": metrics.measure_edge_sharpness(result, ground_truth),
        "excess_detail": metrics.measure_excess_detail(result, ground_truth),
    }


def create_lpips_metrics() -> dict[str, BatchMetric]:
    """Return LPIPS at full size, and at half size, where a pattern at the pixel pitch cannot lower it."""
    from sdk.torch_utils.perceptual import Lpips

    score_images = Lpips().score_images

    def score_half_size_images(results: Iterable[np.ndarray], ground_truth: np.ndarray) -> list[float]:
        return score_images(map(_downsample_by_two, results), _downsample_by_two(ground_truth))

    return {"lpips": score_images, "lpips_half": score_half_size_images}


def average_metrics(sample_scores: Iterable[Mapping[str, Scores]]) -> dict[str, Scores]:
    """Return the mean of each score of each method, over the samples."""
    samples = list(sample_scores)
    return {
        label: {key: float(np.mean([sample[label][key] for sample in samples])) for key in scores}
        for label, scores in samples[0].items()
    }


def _downsample_by_two(image: np.ndarray) -> np.ndarray:
    """Average 2×2 blocks. An odd last row or column is dropped, and a result too small for LPIPS is padded."""
    half = cv2.resize(crop_to_multiple(image, 2), None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    bottom, right = (max(_MIN_LPIPS_SIDE_LENGTH - length, 0) for length in half.shape[:2])
    return cv2.copyMakeBorder(half, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
