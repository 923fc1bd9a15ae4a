import numpy as np
import pytest

from sdk.evaluation.images import create_lpips_metrics


@pytest.mark.parametrize("size", [(30, 30), (37, 52)])
def test_half_size_lpips_ignores_pattern_at_pixel_pitch(vgg, sample_image, size):
    ground_truth = sample_image[: size[0], : size[1]].clip(10, 245)
    checkerboard = 10 - 20 * (np.indices(size).sum(axis=0) % 2)
    results = [(ground_truth + checkerboard[..., None]).astype(np.uint8), ground_truth[::-1].copy()]
    scores = {key: metric(results, ground_truth) for key, metric in create_lpips_metrics().items()}
    assert scores["lpips_half"][0] == 0 < min(scores["lpips"][0], scores["lpips_half"][1])
