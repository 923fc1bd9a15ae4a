import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.image_io.reader import read_rgb
from sdk.imaging import metrics
from sdk.imaging.codecs import apply_jpeg
from sdk.imaging.resize import make_lr_hr_pair, resize_bicubic
from sdk.torch_utils.perceptual import Lpips


def resize_literally(image, factor):
    def evaluate_kernel(x, a=-0.5):
        x = abs(x)
        return (a + 2) * x**3 - (a + 3) * x**2 + 1 if x <= 1 else a * (x**3 - 5 * x**2 + 8 * x - 4) * (x < 2)

    def resize_rows(values):
        count, result = len(values), []
        for index in range(round(count * factor)):
            center = (index + 0.5) / factor - 0.5
            weights = {tap: evaluate_kernel((center - tap) * min(factor, 1)) for tap in range(-count, 2 * count)}
            mirrored = {tap: -tap - 1 if tap < 0 else 2 * count - 1 - tap if tap >= count else tap for tap in weights}
            result.append(sum(w * values[mirrored[tap]] for tap, w in weights.items()) / sum(weights.values()))
        return np.clip(np.floor(np.array(result) + 0.5), 0, 255)

    return resize_rows(resize_rows(image.astype(float)).swapaxes(0, 1)).swapaxes(0, 1)


@pytest.mark.parametrize("factor", [1 / 2, 1 / 3, 1 / 4, 4])
def test_resize_bicubic_equals_matlab_definition(rng, factor):
    image = rng.integers(256, size=(24, 12, 3), dtype=np.uint8)
    assert (resize_bicubic(image, factor) == resize_literally(image, factor)).all()


def test_make_lr_hr_pair_crops_to_multiple_of_scale(sample_image):
    low_resolution, ground_truth = make_lr_hr_pair(sample_image, 3)
    assert low_resolution.shape == (13, 17, 3) and (ground_truth == sample_image[:39, :51]).all()


def test_compute_psnr_uses_limited_range_luma_without_border():
    ground_truth = np.full((20, 20, 3), 100, np.uint8)
    result = ground_truth + 10
    result[:2] = 0
    assert metrics.compute_psnr(result, ground_truth, 2) == pytest.approx(20 * math.log10(255 / (10 * 219 / 255)))


def test_compute_ssim_equals_definition(sample_image, rng):
    ground_truth = sample_image[:18, :20]
    result = np.clip(ground_truth + rng.normal(0, 9, ground_truth.shape), 0, 255).astype(np.uint8)
    taps = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
    window = np.outer(taps, taps) / taps.sum() ** 2
    values = []
    for top, left in np.ndindex(4, 6):
        x, y = (metrics.rgb_to_luma(image, 2)[top : top + 11, left : left + 11] for image in (result, ground_truth))
        mx, my = (window * x).sum(), (window * y).sum()
        vx, vy, cov = ((window * a * b).sum() for a, b in ((x - mx, x - mx), (y - my, y - my), (x - mx, y - my)))
        values.append((2 * mx * my + 6.5025) * (2 * cov + 58.5225) / ((mx**2 + my**2 + 6.5025) * (vx + vy + 58.5225)))
    assert metrics.compute_ssim(result, ground_truth, 2) == pytest.approx(np.mean(values))


def filter_literally(plane, kernel):
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(plane, 1, mode="reflect"), (3, 3))
    return (windows * kernel).sum(axis=(2, 3))


@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 3))
def test_edge_sharpness_and_excess_detail_equal_their_definitions(seed, row_count, column_count):
    images = np.random.default_rng(seed).integers(256, size=(2, 8 * row_count, 8 * column_count, 3), dtype=np.uint8)
    planes = images @ [0.299, 0.587, 0.114]
    sobel, binomial = np.outer([1, 2, 1], [-1, 0, 1]), np.outer([1, 2, 1], [1, 2, 1]) / 16
    actual, expected = (np.dstack([filter_literally(plane, k) for k in (sobel, sobel.T)]) for plane in planes)
    energy = (expected**2).sum(axis=2)
    is_edge = energy >= np.quantile(energy, 0.95)
    sharpness = (actual * expected)[is_edge].sum() / energy[is_edge].sum()
    assert metrics.measure_edge_sharpness(*images) == pytest.approx(sharpness, abs=1e-4)
    highpass = np.array([plane - filter_literally(plane, binomial) for plane in planes])
    rms = np.sqrt((highpass**2).reshape(2, row_count, 8, column_count, 8).mean(axis=(2, 4)))
    assert metrics.measure_excess_detail(*images) == pytest.approx(np.maximum(rms[0] - rms[1], 0).mean(), abs=1e-3)


def test_edge_sharpness_and_excess_detail_separate_blur_from_pattern(sample_image):
    ground_truth = sample_image.clip(20, 235)
    blurred = resize_bicubic(resize_bicubic(ground_truth, 0.25), 4).clip(20, 235)
    patterned = (blurred + (20 - 40 * (np.indices(ground_truth.shape[:2]).sum(axis=0) % 2))[..., None]).astype(np.uint8)
    images = ground_truth, blurred, patterned
    sharpness = [metrics.measure_edge_sharpness(image, ground_truth) for image in images]
    excess = [metrics.measure_excess_detail(image, ground_truth) for image in images]
    assert sharpness[0] == pytest.approx(1) and sharpness[2] == pytest.approx(sharpness[1]) and sharpness[1] < 0.9
    assert excess[0] == 0 and excess[1] < 0.01 and excess[2] > 10


def test_measure_checkerboard_detects_periodic_pattern():
    image = np.full((64, 64, 3), 100, np.uint8)
    assert metrics.measure_checkerboard(image, 4) == 0
    image[::4, ::4] += 8
    assert metrics.measure_checkerboard(image, 4) == pytest.approx(np.std([8] + [0] * 15), rel=0.05)


@pytest.mark.parametrize("scale", [2, 3, 4])
def test_measure_blockiness_detects_jpeg_blocks(scale):
    image = read_rgb(SAMPLE_IMAGE_DIRECTORY / "dog.png")
    assert metrics.measure_blockiness(resize_bicubic(image, scale), scale) == pytest.approx(1, abs=0.15)
    assert metrics.measure_blockiness(resize_bicubic(apply_jpeg(image, 5), scale), scale) > 1.5


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lpips_equals_reference_implementation(vgg, sample_image, monkeypatch):
    import lpips
    import torchvision

    metric = Lpips()
    features = torch.nn.Sequential(*metric.vgg.features, torch.nn.Identity())
    monkeypatch.setattr(torchvision.models, "vgg16", lambda **_: torch.nn.ModuleDict({"features": features}))
    monkeypatch.setattr(torch, "load", partial(torch.load, weights_only=False))  # Its file predates PyTorch 1.6.
    blurred = resize_bicubic(resize_bicubic(sample_image, 0.25), 4)
    pair = [torch.tensor(image).permute(2, 0, 1)[None] / 255 for image in (blurred, sample_image)]
    expected = lpips.LPIPS(net="vgg", verbose=False)(*pair, normalize=True).item()
    assert metric.score_images([blurred, sample_image], sample_image) == pytest.approx([expected, 0], rel=1e-3)
