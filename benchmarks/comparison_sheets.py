"""The images of the README and the docs: `python -m benchmarks.comparison_sheets IMAGES PEER.param -o DIR`.

The photos are those of scikit-image's `skimage/data`, on which no model was trained:

- astronaut.png: NASA, public domain
- chelsea.png: Stefan van der Walt, CC0
- coffee.png: Rachel Michetti, CC0
- rocket.jpg: SpaceX, public domain
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from typer import Argument, Option

from benchmarks.peers import wrap_ncnn
from benchmarks.quality import PEER_LABEL, PEER_SCALE, load_upscaler, upsample_lanczos
from engines.utils.files import stage_atomic_write
from sdk import Upscaler
from sdk.commands.console import run_command
from sdk.evaluation.images import UpscaleFunction
from sdk.image_io.reader import read_rgb
from sdk.imaging.degradation_profiles import DegradationProfile
from sdk.imaging.degradations import degrade_image
from sdk.imaging.resize import crop_to_multiple, make_lr_hr_pair
from tests.support.images import warp_scene

_MAGNIFICATION = 2
_LABEL_HEIGHT, _GAP, _FONT_SIZE = 22, 4, 14
_CREDIT = "Photos: NASA and SpaceX (public domain), Stefan van der Walt and Rachel Michetti (CC0), via scikit-image."
_TEXT_LINES = ("File  Edit  View", "Export as PNG", "Quality: 85%", "1920 x 1080")


def _create_jpeg_profile(quality: int, **changes: Any) -> DegradationProfile:
    compression = {"codecs": {"jpeg": 1}, "quality": [quality] * 2, "chroma_subsampling_probability": 1}
    return DegradationProfile.model_validate({"compression": compression, **changes})


_NOISE = {"probability": 1, "sigma": [15, 15], "color_probability": 1, "correlated_probability": 0}
_PROFILES = {
    "clean": DegradationProfile(),
    "JPEG at quality 40": _create_jpeg_profile(40),
    "blur and JPEG at quality 60": _create_jpeg_profile(
        60, blur={"probability": 1, "sigma": [0.6, 0.6], "anisotropic_probability": 0}
    ),
    "noise of 15 code values": DegradationProfile.model_validate({"noise": _NOISE | {"shot_probability": 0}}),
    "H.264 at QP 30": DegradationProfile.model_validate(
        {"compression": {"codecs": {"h264": 1}, "h264_qp": [30, 30], "frame_count": [3, 3]}}
    ),
}


@dataclass(frozen=True)
class Subject:
    """One row of a sheet."""

    title: str
    filename: str | None
    """`None` is rendered text."""
    center: tuple[int, int]
    """y and x of the crop, in output pixels."""
    degradation: str


_MODEL_SUBJECTS = (
    Subject("Fur", "chelsea.png", (100, 200), "clean"),
    Subject("Porcelain and wood", "coffee.png", (290, 450), "clean"),
    Subject("A face", "astronaut.png", (120, 224), "JPEG at quality 40"),
    Subject("Fur", "chelsea.png", (100, 200), "blur and JPEG at quality 60"),
    Subject("Porcelain and metal", "coffee.png", (270, 370), "noise of 15 code values"),
    Subject("A launch pad", "rocket.jpg", (370, 320), "H.264 at QP 30"),
    Subject("Rendered text", None, (100, 66), "clean"),
)
_README_SUBJECTS = (
    Subject("Porcelain and metal", "coffee.png", (262, 360), "JPEG at quality 40"),
    Subject("Rendered text", None, (100, 86), "JPEG at quality 40"),
)


def render_text(scale: int) -> np.ndarray:
    """Return a menu whose text is 10 pixels high after downsampling by `scale`."""
    image = Image.new("RGB", (96 * scale, 64 * scale), "whitesmoke")
    draw, font = ImageDraw.Draw(image), ImageFont.load_default(10 * scale)
    for index, line in enumerate(_TEXT_LINES):
        draw.text((4 * scale, 12 * index * scale), line, ("black", "navy")[index % 2], font)
    return np.asarray(image)


def create_input(subject: Subject, image_directory: Path) -> np.ndarray:
    """Return the seeded, degraded low-resolution image of `subject`."""
    scale = PEER_SCALE
    image = read_rgb(image_directory / subject.filename) if subject.filename else render_text(scale)
    profile = _PROFILES[subject.degradation]
    return degrade_image(crop_to_multiple(image, scale), scale, profile, np.random.default_rng(0))


def crop_result(result: np.ndarray, center: tuple[int, int], size: tuple[int, int]) -> np.ndarray:
    """Return `size` output pixels around `center`, magnified by pixel repetition."""
    top, left = (position - length // 2 for position, length in zip(center, size, strict=True))
    return result[top : top + size[0], left : left + size[1]].repeat(_MAGNIFICATION, 0).repeat(_MAGNIFICATION, 1)


def write_sheet(path: Path, rows: Mapping[str, Mapping[str, np.ndarray]]) -> None:
    """Write a grid of crops of one size, by row title and then by column heading, with the photos' credit."""
    first_row = next(iter(rows.values()))
    height, width = next(iter(first_row.values())).shape[:2]
    column_pitch, row_pitch = width + _GAP, height + _LABEL_HEIGHT
    sheet = Image.new("RGB", (len(first_row) * column_pitch - _GAP, len(rows) * row_pitch + 2 * _LABEL_HEIGHT), "white")
    draw_text = partial(ImageDraw.Draw(sheet).text, font=ImageFont.load_default(_FONT_SIZE))
    for column, heading in enumerate(first_row):
        draw_text((column * column_pitch + 2, 3), heading, "black")
    for row, (title, crops) in enumerate(rows.items()):
        top = _LABEL_HEIGHT + row * row_pitch
        draw_text((2, top + 3), title, "dimgray")
        for column, crop in enumerate(crops.values()):
            sheet.paste(Image.fromarray(crop), (column * column_pitch, top + _LABEL_HEIGHT))
    draw_text((2, sheet.height - _LABEL_HEIGHT + 3), _CREDIT, "dimgray")
    with stage_atomic_write(path) as partial_path:
        sheet.save(partial_path, "PNG", optimize=True)


def compare_methods(
    subjects: Sequence[Subject], methods: Mapping[str, UpscaleFunction], image_directory: Path, size: tuple[int, int]
) -> dict[str, dict[str, np.ndarray]]:
    """Return the rows of a sheet: each method's result on each subject, cropped to `size`."""
    rows = {}
    for subject in subjects:
        image = create_input(subject, image_directory)
        crops = {label: crop_result(method(image), subject.center, size) for label, method in methods.items()}
        rows[f"{subject.title}, {subject.degradation}, at {_MAGNIFICATION:.0%}"] = crops
    return rows


def compare_reference_methods(image_directory: Path) -> dict[str, dict[str, np.ndarray]]:
    """Return one row of `dhn_x4` with a simulated second view as its reference."""
    image, ground_truth = make_lr_hr_pair(read_rgb(image_directory / "astronaut.png"), PEER_SCALE)
    references = [warp_scene(ground_truth, bend=3)]
    results = {
        "Lanczos": upsample_lanczos(image, PEER_SCALE),
        "dhn_x4, no reference": load_upscaler("dhn_x4").run(image),
        'matching="patches"': Upscaler("dhn_x4", matching="patches").run(image, references=references),
        'matching="flow"': load_upscaler("dhn_x4").run(image, references=references),
        "ground truth": ground_truth,
    }
    crops = {label: crop_result(result, (348, 166), (112, 104)) for label, result in results.items()}
    return {f"A simulated second view as the reference, at {_MAGNIFICATION:.0%}": crops}


def main(
    image_directory: Annotated[Path, Argument(metavar="IMAGES", help="scikit-image's skimage/data directory.")],
    peer_path: Annotated[Path, Argument(metavar="PEER", help="Upscayl's upscayl-lite-4x.param, beside its .bin.")],
    output_directory: Annotated[Path, Option("--output", "-o", help="Where the three PNG files are written.")],
) -> None:
    """Draw before_after.png for the README, models.png for the model card, and references.png."""
    methods = {
        "Lanczos": partial(upsample_lanczos, scale=PEER_SCALE),
        "fast_x4": load_upscaler("fast_x4").run,
        "dtsn_x4, detail=0": load_upscaler("dtsn_x4", 0).run,
        "dtsn_x4": load_upscaler("dtsn_x4").run,
        "restore_x4": load_upscaler("restore_x4").run,
        PEER_LABEL: wrap_ncnn(peer_path),
    }
    readme_methods = {label: methods[label] for label in ("Lanczos", "restore_x4", PEER_LABEL)}
    sheets = {
        "before_after.png": compare_methods(_README_SUBJECTS, readme_methods, image_directory, (112, 144)),
        "models.png": compare_methods(_MODEL_SUBJECTS, methods, image_directory, (96, 104)),
        "references.png": compare_reference_methods(image_directory),
    }
    for filename, rows in sheets.items():
        write_sheet(output_directory / filename, rows)


if __name__ == "__main__":
    run_command(main)
