"""The output of `sr-eval`: table rows, JSON, and a self-contained HTML page with a slider between any two results."""

import base64
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from html import escape
from pathlib import Path
from string import Template

import numpy as np

from sdk.evaluation.images import EvaluationResult, Scores
from sdk.evaluation.suite import GROUND_TRUTH_LABEL, SuiteResult
from sdk.image_io.png import encode_frame

COLUMNS = {
    "psnr": ("PSNR", ".2f"),
    "ssim": ("SSIM", ".4f"),
    "lpips": ("LPIPS", ".4f"),
    "lpips_half": ("half-size LPIPS", ".4f"),
    "edge_sharpness": ("edge sharpness", ".3f"),
    "excess_detail": ("excess detail", ".3f"),
    "laplacian": ("Laplacian", ".2f"),
    "grid": ("grid", ".2f"),
    "blocks": ("blocks", ".2f"),
    "flicker": ("flicker", ".3f"),
}
"""The heading and the format of each score."""

_TEMPLATE_PATH = Path(__file__).with_name("report.html")
_MAX_CROP_SIZE = 512
"""The page embeds a center crop: full images would make it too large for a browser."""


def format_table_rows(scores: Mapping[str, Scores], keys: Sequence[str] = tuple(COLUMNS)) -> list[list[str]]:
    """Return the headings and a row for each method, with those of `keys` that were measured."""
    keys = [key for key in keys if key in next(iter(scores.values()))]
    rows = [[label, *(format(values[key], COLUMNS[key][1]) for key in keys)] for label, values in scores.items()]
    return [["", *(COLUMNS[key][0] for key in keys)], *rows]


def format_title(result: SuiteResult) -> str:
    """Return what was scored, at which scale, and the backend and precision of each model."""
    count = len(result.sample_scores)
    subject = "A video" if result.is_video else "1 image" if count == 1 else f"{count} images"
    runtimes = {label: f"on {info.backend} in {info.precision}" for label, info in result.models.items()}
    if len(set(runtimes.values())) == 1:
        description = next(iter(runtimes.values()))
    else:
        description = ", ".join(f"{label} {runtime}" for label, runtime in runtimes.items())
    return f"{subject} at ×{next(iter(result.models.values())).scale}, {description}"


def render_json(result: SuiteResult) -> str:
    """Return all scores. The `Info` of the first model is at the top level, and that of each under `models`."""
    models = {label: asdict(info) for label, info in result.models.items()}
    scores = {"mean": result.mean_scores, "pictures": result.sample_scores}
    return json.dumps({**next(iter(models.values())), "models": models, **scores}, indent=2)


def render_section(name: str, result: EvaluationResult) -> str:
    """Return the HTML of one sample."""
    images = {**result.results, GROUND_TRUTH_LABEL: result.ground_truth}
    tags = "".join(f'<img alt="{escape(label)}" src="{_encode_data_url(image)}">' for label, image in images.items())
    return (
        f'<section><h2>{escape(name)}</h2><div class="images">{tags}</div>'
        '<p><select aria-label="left"></select><input type="range" step="any" aria-label="divider">'
        f'<select aria-label="right"></select></p>{_render_table(result.scores)}</section>\n'
    )


def render_page(result: SuiteResult, sections: Sequence[str]) -> str:
    """Return the HTML page: the mean scores, then `sections`."""
    return Template(_TEMPLATE_PATH.read_text(encoding="utf-8")).substitute(
        title=escape(format_title(result)), means=_render_table(result.mean_scores), sections="".join(sections)
    )


def _render_table(scores: Mapping[str, Scores]) -> str:
    rows = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in format_table_rows(scores))
    return "<table>" + "".join(f"<tr>{row}</tr>" for row in rows) + "</table>"


def _encode_data_url(image: np.ndarray) -> str:
    top, left = (max(length - _MAX_CROP_SIZE, 0) // 2 for length in image.shape[:2])
    crop = image[top : top + _MAX_CROP_SIZE, left : left + _MAX_CROP_SIZE]
    return "data:image/png;base64," + base64.b64encode(encode_frame(crop)).decode()
