"""Synthetic references: the ground target with the errors that real references retain after alignment."""

import cv2
import numpy as np

from sdk.imaging.resize import downsample_plane
from sdk.reference.alignment.photometric import match_illumination
from trainers.data.distributions import sample_log_uniform

_EASY_PROBABILITY, _UNRELATED_PROBABILITY, _OCCLUSION_PROBABILITY = 0.45, 0.06, 0.25


def synthesize_references(
    inputs: np.ndarray, targets: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` × N references for N×H×W luma patches, matched in illumination, and the same downsampled."""
    scale = targets.shape[1] // inputs.shape[1]
    references = []
    for low_resolution, target in count * list(zip(inputs, targets, strict=True)):
        other = targets[rng.integers(len(targets)), ::-1, ::-1].copy()
        references.append(match_illumination(synthesize_reference(target, other, rng), low_resolution, scale))
    return np.stack(references), np.stack([downsample_plane(reference, scale) for reference in references])


def synthesize_reference(target: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Both images and the result are float32 luma in [0, 1]. `other` supplies the content that differs."""
    # The errors of a real reference are correlated: one from the same viewpoint and day has few of any type.
    severity = (
        sample_log_uniform(rng, 0.05, 0.5) if rng.random() < _EASY_PROBABILITY else sample_log_uniform(rng, 0.5, 2.0)
    )
    image = _misalign_image(_replace_grain(target, other, rng), severity * sample_log_uniform(rng, 0.4, 2.0), rng)
    image = other if rng.random() < _UNRELATED_PROBABILITY else _simulate_scene_change(image, other, severity, rng)
    # Dense flow warps any reference until its low frequencies agree, so that agreement overstates its quality.
    image = image + np.float32(rng.uniform(0, 0.6)) * cv2.GaussianBlur(target - image, (0, 0), 1.5)
    severity = min(severity, 1.0)
    image = np.clip(image, 0, 1) ** np.float32(np.exp(rng.normal(0, 0.1 + 0.3 * severity)))
    image = image * np.exp(0.3 * severity * _generate_smooth_noise(image, 32, rng))
    image = _simulate_camera(image * np.float32(sample_log_uniform(rng, 0.4, 1.2)), rng)
    if rng.random() < _OCCLUSION_PROBABILITY:
        image = np.where(
            _generate_smooth_noise(image, sample_log_uniform(rng, 12, 64), rng) > rng.uniform(0, 1.5), other, image
        )
    return image


def _generate_smooth_noise(template: np.ndarray, period: float, rng: np.random.Generator) -> np.ndarray:
    """Smooth noise of about unit variance."""
    knots = rng.standard_normal([int(length / period) + 2 for length in template.shape], np.float32)
    return cv2.resize(knots, template.shape[::-1], interpolation=cv2.INTER_CUBIC)


def _replace_grain(target: np.ndarray, other: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Part of a photo's finest detail is unique to it, such as noise. Lower frequencies do not show how much."""
    grain, other_grain = (each - cv2.GaussianBlur(each, (0, 0), 1.0) for each in (target, other))
    other_grain *= cv2.GaussianBlur(np.abs(grain), (0, 0), 3) / (
        cv2.GaussianBlur(np.abs(other_grain), (0, 0), 3) + 0.002
    )
    shared = rng.uniform(0.5, 1.0)
    return target + (shared - 1) * grain + (1 - shared**2) ** 0.5 * other_grain


def _misalign_image(image: np.ndarray, pixels: float, rng: np.random.Generator) -> np.ndarray:
    period = sample_log_uniform(rng, 8, 48)
    y, x = (axis + pixels * _generate_smooth_noise(image, period, rng) for axis in np.indices(image.shape, np.float32))
    return cv2.remap(image, x, y, cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)


def _simulate_scene_change(
    image: np.ndarray, other: np.ndarray, severity: float, rng: np.random.Generator
) -> np.ndarray:
    """Illumination and viewpoint change the image most where its local contrast is high."""
    contrast = image - cv2.GaussianBlur(image, (0, 0), 3)
    strength = cv2.GaussianBlur(np.abs(contrast), (0, 0), 3) + 0.003
    pattern = other - cv2.GaussianBlur(other, (0, 0), sample_log_uniform(rng, 0.8, 6))
    pattern /= cv2.GaussianBlur(np.abs(pattern), (0, 0), 4) + 0.003
    amount = severity * sample_log_uniform(rng, 0.2, 1.0) * np.exp(0.5 * _generate_smooth_noise(image, 24, rng))
    return image + amount * strength * pattern + 0.3 * severity * _generate_smooth_noise(image, 10, rng) * contrast


def _simulate_camera(image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Fewer pixels or a softer lens, or else sharpening; then noise and compression."""
    size = image.shape[::-1]
    zoom = sample_log_uniform(rng, 0.25, 1.0) if rng.random() < 0.35 else 1.0
    sigma = rng.uniform(0.2, 0.8) / zoom * np.exp(rng.normal(0, 0.2, 2))
    soft = cv2.GaussianBlur(image, (0, 0), sigmaX=sigma[0], sigmaY=sigma[1])
    image = soft if zoom < 1 or rng.random() < 0.5 else image + np.float32(rng.uniform(0, 2)) * (image - soft)
    image = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_CUBIC)
    noise = sample_log_uniform(rng, 0.2, 4) * rng.standard_normal(image.shape, np.float32)
    encoded = np.clip(255 * image + noise + 0.5, 0, 255).astype(np.uint8)
    if rng.random() < 0.5:
        data = cv2.imencode(".jpg", encoded, [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 98))])[1]
        encoded = np.asarray(cv2.imdecode(data, cv2.IMREAD_GRAYSCALE))
    return cv2.resize(encoded / np.float32(255), size, interpolation=cv2.INTER_CUBIC)
