"""Each loss against a slow, literal version of its equation."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from trainers.losses.artifacts import band_energy_loss, checkerboard_loss, excess_detail_loss
from trainers.losses.flicker import flicker_loss
from trainers.losses.gabor import OrientationLoss, build_gabor_bank
from trainers.losses.gradient import gradient_loss
from trainers.losses.guided import guided_loss
from trainers.losses.local_statistics import local_correlation_loss, local_gram_loss
from trainers.losses.luma import luma_loss
from trainers.losses.sharpness import sharpness_loss
from trainers.networks.conv_stack import ConvStack


@pytest.fixture
def noise(rng):
    torch.manual_seed(0)
    return lambda *shape: torch.tensor(rng.normal(size=shape), dtype=torch.float32)


def test_gradient_loss_matches_equation_2(noise):
    result, target = noise(1, 3, 9, 10).numpy(), noise(1, 3, 9, 10).numpy()
    total = 0.0
    for (y, x), (v, u) in itertools.product(np.ndindex(9, 10), repeat=2):
        if max(abs(y - v), abs(x - u)) <= 7:
            total += np.abs((result[..., y, x] - result[..., v, u]) - (target[..., y, x] - target[..., v, u])).sum()
    assert gradient_loss(torch.tensor(result - target), None) == pytest.approx(total / result.size / (15**2 - 1), 1e-4)


def test_gabor_bank_has_published_frequencies():
    bank = build_gabor_bank()
    assert bank.shape == (4 * 18 * 3, 51, 51)
    along_x = bank.view(4, 18, 3, 51, 51)[:, 0, 0, 25]
    frequencies = (along_x[:, 26] / along_x[:, 25]).angle() / (2 * np.pi) % 1
    assert frequencies.numpy() == pytest.approx(np.geomspace(0.07, 0.7, 4), abs=1e-4)


def test_orientation_loss_matches_equation_3(noise):
    result, target = noise(1, 1, 12, 12), noise(1, 1, 12, 12)
    filters = torch.cat([build_gabor_bank().real, build_gabor_bank().imag])[:, None]
    responses = [F.conv2d(image, filters.flip(2, 3), padding=25) for image in (result, target)]
    expected = (responses[0] - responses[1]).abs().mean().item()
    assert OrientationLoss(12)(result - target, None) == pytest.approx(expected, 1e-3)


def test_guided_loss_matches_equation_5(noise, rng):
    fused, deterministic, stochastic = (noise(1, 3, 5, 6) for _ in range(3))
    structural = rng.random((5, 6)) < 0.3
    on, off = [], []
    for y, x in np.ndindex(5, 6):
        target = deterministic if structural[y, x] else deterministic + stochastic
        (on if structural[y, x] else off).append((fused - target)[..., y, x].abs().mean())
    mask = torch.tensor(structural, dtype=torch.float32)[None, None]
    assert guided_loss(fused, deterministic, stochastic, mask) == pytest.approx(np.mean(on) + np.mean(off), 1e-5)
    assert guided_loss(fused, deterministic, stochastic, 0 * mask).isfinite()


def iterate_windows(maps, window_size):
    for top, left in np.ndindex(maps.shape[2] - window_size + 1, maps.shape[3] - window_size + 1):
        yield maps[0, :, top : top + window_size, left : left + window_size].double().numpy()


def test_local_gram_loss_matches_equations_9_and_10(noise):
    result, target = noise(1, 6, 5, 7), noise(1, 6, 5, 7)

    def compute_gram(window):
        return np.array([[(a * b).sum() for b in window] for a in window])

    distances = [
        ((compute_gram(a) - compute_gram(b)) ** 2).sum()
        for a, b in zip(iterate_windows(result, 3), iterate_windows(target, 3), strict=True)
    ]
    assert local_gram_loss(result, target, 3) == pytest.approx(np.mean(distances) / (2 * 6 * 9**2), 1e-4)


def test_local_correlation_loss_matches_equations_11_to_13(noise):
    result, target = noise(1, 2, 6, 7), noise(1, 2, 6, 7)

    def compute_correlation(window):
        result = np.zeros((2, 5, 5))
        for i, j, y, x in itertools.product(range(-2, 3), range(-2, 3), range(5), range(5)):
            if 0 <= y - i < 5 and 0 <= x - j < 5:
                result[:, i, j] += window[:, y, x] * window[:, y - i, x - j] / ((5 - abs(i)) * (5 - abs(j)))
        return result

    pairs = zip(iterate_windows(result, 5), iterate_windows(target, 5), strict=True)
    expected = np.mean([((compute_correlation(a) - compute_correlation(b)) ** 2).sum() for a, b in pairs]) / (
        2 * 2 * 25**2
    )
    assert local_correlation_loss(result, target, 5, None) == pytest.approx(expected, 1e-4)


def test_sampled_losses_are_unbiased(noise):
    error, other, orientation = noise(2, 3, 16, 16), noise(2, 3, 16, 16), OrientationLoss(16)
    for loss in (
        lambda samples: gradient_loss(error, samples),
        lambda samples: orientation(error, samples),
        lambda samples: local_correlation_loss(error, other, 5, samples),
    ):
        assert np.mean([loss(4) for _ in range(200)]) == pytest.approx(loss(None).item(), rel=0.1)


def test_checkerboard_loss_detects_pattern_but_not_offset():
    error = torch.full((1, 3, 32, 32), 0.1)
    assert checkerboard_loss(error, 4) < 1e-4
    error[..., ::4, ::4] += 0.1
    assert checkerboard_loss(error, 4) == pytest.approx(2 * np.std([0.1] + [0] * 15), 1e-3)


def test_band_energy_loss_compares_amplitude_of_each_band(noise):
    result, target = noise(1, 3, 10, 18), noise(1, 3, 10, 18)
    cosines = np.cos(np.pi * np.outer(range(3), np.arange(3) + 0.5) / 3)
    cosines /= np.linalg.norm(cosines, axis=1, keepdims=True)

    def compute_band_amplitudes(image, left):
        spectra = [
            cosines @ window.mean(axis=0) @ cosines.T for window in iterate_windows(image[..., left : left + 10], 3)
        ]
        return np.sqrt(np.mean(np.square(spectra), axis=0))[np.add.outer(range(3), range(3)) > 1]

    expected = np.mean(
        [np.abs(compute_band_amplitudes(result, left) - compute_band_amplitudes(target, left)) for left in (0, 8)]
    )
    assert band_energy_loss(result, target) == pytest.approx(expected, 1e-3)
    assert band_energy_loss(-target, target) == 0


def test_flicker_loss_measures_input_and_quantization_noise():
    torch.manual_seed(0)
    images = torch.zeros(4, 3, 64, 64)
    flipped = math.erfc(0.5 / 0.4 / 2**0.5)
    assert flicker_loss(torch.nn.Identity(), images, images) == pytest.approx(flipped / 255, rel=0.05)

    body, bright = ConvStack(3, 0), images + 1000
    assert flicker_loss(body, bright, bright) == pytest.approx(1000 / 128 / 4, rel=0.05)
    assert (body(bright) == bright).all(), "the noise is removed after the loss"


def test_luma_loss_takes_root_for_each_patch(noise):
    error = noise(2, 3, 4, 5) * torch.tensor([1, 9]).view(2, 1, 1, 1)
    lumas = [0.299 * red + 0.587 * green + 0.114 * blue for red, green, blue in error]
    roots = [((luma**2).mean() + (patch**2).mean() / 4) ** 0.5 for luma, patch in zip(lumas, error, strict=True)]
    assert luma_loss(error) == pytest.approx(np.mean(roots), 1e-4)


def test_excess_detail_loss_matches_blockwise_definition(noise):
    result, target = noise(1, 3, 10, 18), noise(1, 3, 10, 18)
    target[..., 9:] *= 0.1
    target[..., :9] *= 3
    kernel = np.outer([1, 2, 1], [1, 2, 1]) / 16

    def compute_rms(image, left):
        lumas = (np.tensordot([0.299, 0.587, 0.114], w, 1) for w in iterate_windows(image[..., left : left + 10], 3))
        return np.sqrt(np.mean([(luma[1, 1] - (kernel * luma).sum()) ** 2 for luma in lumas]))

    excess = [compute_rms(result, left) - compute_rms(target, left) for left in (0, 8)]
    assert excess[0] < 0 < excess[1]
    assert excess_detail_loss(result, target) == pytest.approx(excess[1] / 2, 1e-3)


def test_sharpness_loss_matches_sobel_definition(noise):
    result, target = 0.1 * noise(1, 3, 6, 7), 0.3 * noise(1, 3, 6, 7)
    sobel = np.outer([-1, 0, 1], [1, 2, 1]) / 8

    def compute_gradient(window):
        luma = np.tensordot([0.299, 0.587, 0.114], window, 1)
        return np.array([(sobel * luma).sum(), (sobel.T * luma).sum()])

    terms = []
    for windows in zip(iterate_windows(result, 3), iterate_windows(target, 3), strict=True):
        actual, expected = map(compute_gradient, windows)
        magnitude = np.hypot(*expected)
        terms.append(np.interp(magnitude, [0.03, 0.09], [0, 1]) * max(magnitude - actual @ expected / magnitude, 0))
    assert sharpness_loss(result, target) == pytest.approx(np.mean(terms), 1e-4)
    assert sharpness_loss(2 * target, target) == 0
