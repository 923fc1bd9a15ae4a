"""Low-resolution images as lenses, sensors, resizers and codecs produce them."""

import math
from collections.abc import Mapping

import cv2
import numpy as np
from PIL import Image

from sdk.imaging.codecs import apply_h264, apply_jpeg, apply_mpeg4, apply_webp
from sdk.imaging.degradation_profiles import (
    BlurOptions,
    CompressionOptions,
    DegradationProfile,
    NoiseOptions,
    ResizeFilter,
    SharpeningOptions,
)


def degrade_image(image: np.ndarray, scale: int, profile: DegradationProfile, rng: np.random.Generator) -> np.ndarray:
    """Return a random low-resolution version of a uint8 RGB `image` whose dimensions are multiples of `scale`.

    The order is blur, an optional pass of resizing and compression, resizing, noise, sharpening, compression. The
    result stays aligned with `image`.
    """
    height, width = (length // scale for length in image.shape[:2])
    if rng.random() < profile.blur.probability:
        image = _blur_image(image, scale, profile.blur, rng)
    if rng.random() < profile.second_pass.probability:
        factor = min(rng.uniform(*profile.second_pass.size), scale)
        size = math.ceil(width * factor), math.ceil(height * factor)
        image = _resize_image(image, size, _choose_key(profile.resize_filters, rng))
        image = _compress_image(image, profile.compression, rng)
    image = _resize_image(image, (width, height), _choose_key(profile.resize_filters, rng))
    if rng.random() < profile.noise.probability:
        image = _add_noise(image, profile.noise, rng)
    if rng.random() < profile.sharpening.probability:
        image = _sharpen_image(image, profile.sharpening, rng)
    return _compress_image(image, profile.compression, rng)


def _choose_key[Key: str](weights: Mapping[Key, float], rng: np.random.Generator) -> Key:
    keys = sorted(weights)
    probabilities = np.array([weights[key] for key in keys])
    return keys[rng.choice(len(keys), p=probabilities / probabilities.sum())]


def _blur_image(image: np.ndarray, scale: int, options: BlurOptions, rng: np.random.Generator) -> np.ndarray:
    sigma = scale * rng.uniform(*options.sigma)
    if rng.random() >= options.anisotropic_probability:
        return cv2.GaussianBlur(image, (0, 0), sigma)
    radius, angle = math.ceil(2.5 * sigma), rng.uniform(0, np.pi)
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1] / sigma
    major = x * np.cos(angle) + y * np.sin(angle)
    minor = (y * np.cos(angle) - x * np.sin(angle)) / rng.uniform(*options.aspect_ratio)
    kernel = np.exp(-0.5 * (major**2 + minor**2) ** rng.uniform(*options.exponent))
    return cv2.filter2D(image, -1, (kernel / kernel.sum()).astype(np.float32))


def _resize_image(image: np.ndarray, size: tuple[int, int], resize_filter: ResizeFilter) -> np.ndarray:
    """`size` is (width, height)."""
    match resize_filter:
        case "aliased":
            return cv2.resize(image, size, interpolation=cv2.INTER_LINEAR)
        case "area":
            return cv2.resize(image, size, interpolation=cv2.INTER_AREA)
        case "subpixel":  # Red is sampled a third of a pixel to the left, and blue a third to the right.
            rows = cv2.resize(image, (image.shape[1], size[1]), interpolation=cv2.INTER_AREA)
            stripes = cv2.blur(cv2.resize(rows, (3 * size[0], size[1]), interpolation=cv2.INTER_LINEAR), (3, 1))
            return np.dstack([stripes[:, channel::3, channel] for channel in range(3)])
    return np.array(Image.fromarray(image).resize(size, Image.Resampling[resize_filter.upper()]))


def _add_noise(image: np.ndarray, options: NoiseOptions, rng: np.random.Generator) -> np.ndarray:
    sigma = np.interp(rng.random() ** options.skew, (0, 1), options.sigma)
    channel_count = 3 if rng.random() < options.color_probability else 1
    noise = rng.standard_normal((*image.shape[:2], channel_count), np.float32)
    if rng.random() < options.correlated_probability:
        noise = np.atleast_3d(cv2.GaussianBlur(noise, (0, 0), rng.uniform(*options.correlation_sigma)))
        noise *= 1.7  # Restores most of the amplitude that the blur removes.
    if rng.random() < options.shot_probability:
        noise = noise * np.sqrt(image.mean(axis=2, keepdims=True, dtype=np.float32) / 128 + 0.05)
    return (image + np.float32(sigma) * noise + 0.5).clip(0, 255).astype(np.uint8)


def _sharpen_image(image: np.ndarray, options: SharpeningOptions, rng: np.random.Generator) -> np.ndarray:
    amount = rng.uniform(*options.amount)
    return cv2.addWeighted(image, 1 + amount, cv2.GaussianBlur(image, (0, 0), rng.uniform(*options.sigma)), -amount, 0)


def _compress_image(image: np.ndarray, options: CompressionOptions, rng: np.random.Generator) -> np.ndarray:
    codec = _choose_key(options.codecs, rng)
    if codec == "none":
        return image

    def sample_integer(bounds: tuple[int, int]) -> int:
        return int(rng.integers(*bounds, endpoint=True))

    height, width = image.shape[:2]
    top, left = (sample_integer((0, options.max_block_offset)) for _ in range(2))
    padded = cv2.copyMakeBorder(image, top, (top + height) % 2, left, (left + width) % 2, cv2.BORDER_REFLECT)
    if codec == "jpeg":
        subsample_chroma = rng.random() < options.chroma_subsampling_probability
        decoded = apply_jpeg(padded, sample_integer(options.quality), subsample_chroma=subsample_chroma)
    elif codec == "webp":
        decoded = apply_webp(padded, sample_integer(options.quality))
    else:
        frames = _simulate_pan(padded, sample_integer(options.frame_count), options.max_motion * rng.uniform(-1, 1, 2))
        if codec == "h264":
            decoded = apply_h264(frames, qp=str(sample_integer(options.h264_qp)), preset="veryfast")[-1]
        else:
            decoded = apply_mpeg4(frames, sample_integer(options.mpeg4_quantizer))[-1]
    return decoded[top : top + height, left : left + width]


def _simulate_pan(image: np.ndarray, frame_count: int, velocity: np.ndarray) -> list[np.ndarray]:
    """Return frames that move at `velocity`, in pixels a frame, and end with `image`."""
    matrices = (np.column_stack([np.eye(2), age * velocity]) for age in range(frame_count - 1, 0, -1))
    size = image.shape[1::-1]
    return [
        *(cv2.warpAffine(image, m, size, flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT) for m in matrices),
        image,
    ]
