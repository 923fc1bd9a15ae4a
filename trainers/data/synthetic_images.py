"""Generated text, line art and grids: sharp structure that photos contain too little of."""

import string
from functools import cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from trainers.data.distributions import sample_log_uniform

IMAGE_SIZE = 528
_CANVAS_SIZE = 2 * IMAGE_SIZE
_FONT_PREFIXES = ("DejaVuSans", "DejaVuSerif", "STIXGeneral", "cmr10", "cmss10", "cmb10", "cmtt10")
_CHARACTERS = list(
    5 * string.ascii_lowercase + 8 * "eatoinsr" + string.ascii_uppercase + string.digits + 45 * " " + ".,:-/()"
)
"""Roughly in the proportions of prose."""


def render_synthetic_image(background: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a uint8 RGB image of text, outlined shapes or grids, over a flat color or a faded `background`."""
    is_light = rng.random() < 0.65
    canvas: np.ndarray = np.full((_CANVAS_SIZE, _CANVAS_SIZE, 3), _sample_color(245 if is_light else 30, rng), np.uint8)
    if rng.random() < 0.3:
        resized = cv2.resize(background, canvas.shape[:2], interpolation=cv2.INTER_CUBIC)
        canvas = cv2.addWeighted(canvas, 0.5, resized, 0.5, 0)
    choice = rng.random()
    if choice < 0.45:
        canvas = _draw_text(canvas, 20 if is_light else 235, rng)
    else:
        canvas = _draw_shapes(canvas, rng) if choice < 0.65 else _draw_grids(canvas, rng)
    return np.array(Image.fromarray(canvas).resize((IMAGE_SIZE, IMAGE_SIZE), Image.Resampling.HAMMING))


def _sample_color(gray: float, rng: np.random.Generator) -> tuple[int, ...]:
    chroma = rng.normal(0, rng.choice([0, 4, 25, 70]), 3)
    return tuple(int(value) for value in np.clip(gray + rng.normal(0, 10) + chroma, 0, 255))


@cache
def _list_font_paths() -> list[Path]:
    import matplotlib

    paths = Path(matplotlib.get_data_path(), "fonts", "ttf").glob("*.ttf")
    return sorted(path for path in paths if path.name.startswith(_FONT_PREFIXES) and "Display" not in path.name)


def _draw_text(canvas: np.ndarray, gray: float, rng: np.random.Generator) -> np.ndarray:
    page, y, paths = Image.fromarray(canvas), 0, _list_font_paths()
    draw = ImageDraw.Draw(page)
    while y < _CANVAS_SIZE:
        size = int(2 * sample_log_uniform(rng, 24, 100))
        # Most screens show an upright sans-serif: Pillow's own font, or DejaVu Sans.
        path = paths[rng.integers(len(paths))] if rng.random() < 0.75 else paths[0].with_name("DejaVuSans.ttf")
        font = ImageFont.load_default(size) if rng.random() < 0.3 else ImageFont.truetype(path, size)
        text = "".join(rng.choice(_CHARACTERS, 3 * _CANVAS_SIZE // size))
        position = int(rng.integers(-40, 40)), y
        draw.text(position, text.upper() if rng.random() < 0.15 else text, _sample_color(gray, rng), font)
        y += int(size * rng.uniform(1.1, 1.5))
    return np.asarray(page)


def _draw_shapes(canvas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    fraction_bits = 4
    for _ in range(70):
        angles = np.linspace(0, 2 * np.pi, rng.choice([4, 5, 6, 200, 200, 200]))
        harmonics = sum(rng.normal(0, 0.3 / k) * np.sin(k * angles + rng.uniform(0, 2 * np.pi)) for k in range(1, 6))
        radii = rng.uniform(20, 260) * (1 + harmonics)
        points = rng.uniform(0, _CANVAS_SIZE, 2) + np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])
        polygons = [(2**fraction_bits * points).astype(np.int32)]
        if rng.random() < 0.7:
            cv2.fillPoly(canvas, polygons, _sample_color(rng.uniform(90, 255), rng), cv2.LINE_AA, fraction_bits)
        thickness = int(rng.integers(2, 14))
        cv2.polylines(canvas, polygons, False, _sample_color(25, rng), thickness, cv2.LINE_AA, fraction_bits)
    return canvas


def _draw_grids(canvas: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw four overlapping planes in perspective, each with one or two sets of parallel lines."""
    y, x = (np.indices(canvas.shape[:2], np.float32) - IMAGE_SIZE) / IMAGE_SIZE

    def project(angle: float) -> np.ndarray:
        return x * np.float32(np.cos(angle)) + y * np.float32(np.sin(angle))

    def sample_fill() -> np.ndarray:
        return np.full_like(canvas, _sample_color(rng.uniform(0, 255), rng))

    for index in range(4):
        depth = 1 + rng.uniform(0, 0.5) * project(rng.uniform(0, 2 * np.pi))
        plane = cv2.addWeighted(canvas, 0.2, sample_fill(), 0.8, 0) if index else canvas
        angle = rng.normal(0, 0.15) + rng.choice([0, np.pi / 2, rng.uniform(0, np.pi)])
        for rotation in (0, np.pi / 2 + rng.normal(0, 0.2))[: rng.integers(1, 3)]:
            period = 2 * sample_log_uniform(rng, 6, 50)
            phase = project(angle + rotation) / depth * (IMAGE_SIZE / period)
            alpha = ((rng.uniform(0.06, 0.3) - np.abs(phase - phase.round())) * period + 0.5).clip(0, 1)
            plane = cv2.blendLinear(sample_fill(), plane, alpha, 1 - alpha)
        is_covered = project(rng.uniform(0, 2 * np.pi)) > (rng.uniform(0, 0.6) if index else -np.inf)
        canvas = np.where(is_covered[..., None], plane, canvas)
    return canvas
