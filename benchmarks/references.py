"""The gain and the cost of references: `python -m benchmarks.references COMPACT.pth SCENES OTHER_IMAGES`."""

import logging
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
from typer import Argument

from benchmarks.timing import (
    FRAME,
    CompactWeights,
    create_baseline,
    measure_median_latency,
    measure_seconds,
    print_markdown,
)
from sdk import ReferenceLibrary, Upscaler
from sdk.commands.console import run_command
from sdk.evaluation.benchmark import create_sample_frame
from sdk.evaluation.dataset import find_scenes
from sdk.image_io.discovery import find_images
from sdk.image_io.reader import read_rgb
from sdk.imaging.metrics import compute_psnr
from sdk.imaging.resize import make_lr_hr_pair
from sdk.reference.retrieval.binary_codes import parse_codes
from sdk.reference.retrieval.database import connect_to_index
from sdk.reference.retrieval.indexer import insert_image

Scenes = Mapping[Path, list[Path]]

_SCALE = 4
_LARGE_LIBRARY_SIZE = 10_000


def pad_library(index_path: Path, template_directory: Path) -> None:
    """Fill the index with copies of the features of `template_directory`: points shuffled, one bit in eight flipped."""
    rng = np.random.default_rng(0)
    with connect_to_index(index_path) as database, database:
        rows = database.execute("SELECT path, points, codes FROM photos JOIN features ON id = photo").fetchall()
        templates = [row[1:] for row in rows if row[0].startswith(bytes(template_directory.resolve()))]
        for index in range(_LARGE_LIBRARY_SIZE - len(rows)):
            points, codes = templates[index % len(templates)]
            flips = np.bitwise_and.reduce(rng.integers(256, size=(3, len(codes)), dtype=np.uint8))
            shuffled_points = rng.permutation(np.frombuffer(points, "<f4").reshape(-1, 2))
            perturbed_codes = parse_codes(codes) ^ parse_codes(flips.tobytes())
            insert_image(database, (b"/synthetic/%d" % index, "", str(index)), shuffled_points, perturbed_codes)


def print_gains(scenes: Scenes, flow: Upscaler, patches: Upscaler, libraries: Sequence[ReferenceLibrary]) -> None:
    """Print each scene's PSNR without references, and the gain of each method over that."""
    deterministic = Upscaler("dtsn_x4", device="cpu", detail=0)
    rows, all_references = {}, list(scenes.values())
    for index, (target, references) in enumerate(scenes.items()):
        low_resolution, ground_truth = make_lr_hr_pair(read_rgb(target), _SCALE)
        unrelated = all_references[index - len(scenes) // 2]
        results = [
            flow.run(low_resolution),
            deterministic.run(low_resolution),
            patches.run(low_resolution, references=references),
            *(flow.run(low_resolution, references=source) for source in (references, *libraries, unrelated)),
        ]
        base_psnr, *psnrs = (compute_psnr(result, ground_truth, _SCALE) for result in results)
        rows[target.parent.name] = [base_psnr, *(psnr - base_psnr for psnr in psnrs)]
    rows["mean"] = np.mean(list(rows.values()), axis=0).tolist()
    library_headings = [f"library of {len(library):,}" for library in libraries]
    print_markdown(
        ["scene", "no references, dB", "dtsn_x4, detail=0", "published", "default", *library_headings, "unrelated"],
        ([scene, f"{psnr:.2f}", *(f"{gain:+.2f}" for gain in gains)] for scene, (psnr, *gains) in rows.items()),
    )


def print_latencies(
    scenes: Scenes, flow: Upscaler, patches: Upscaler, library: ReferenceLibrary, baseline_weights: Path
) -> None:
    """Print the latencies on the largest of the scenes that have the most references."""
    target = max(scenes, key=lambda path: (len(scenes[path]), read_rgb(path).size))
    low_resolution, ground_truth = make_lr_hr_pair(read_rgb(target), _SCALE)
    references, (height, width) = scenes[target], ground_truth.shape[:2]
    functions = {
        "the baseline": partial(create_baseline(baseline_weights), create_sample_frame(*FRAME)),
        f"a {width}×{height} result, {len(references)} files": partial(flow.run, low_resolution, references=references),
        f"a query of the library of {len(library):,}": partial(library.find, low_resolution),
        "opening that library": partial(ReferenceLibrary, library.path),
    }
    latencies = measure_median_latency(functions, round_count=3)
    latencies["the same result by the published method"] = 1000 * measure_seconds(
        partial(patches.run, low_resolution, references=references)
    )
    rows = ([label, f"{ms:.0f}", f"{ms / latencies['the baseline']:.2f}"] for label, ms in latencies.items())
    print_markdown(["", "ms", "relative to the baseline"], rows)


def main(
    weights: CompactWeights,
    scene_directory: Annotated[Path, Argument(help="A subdirectory for each scene, with a `target` and other views.")],
    distractor_directory: Annotated[Path, Argument(help="Unrelated images, to fill the library.")],
) -> None:
    """Measure `dhn_x4` with each scene's own references, with those that a library finds, and with unrelated ones."""
    logging.getLogger("sdk").setLevel(logging.ERROR)
    scenes = find_scenes(find_images(scene_directory))
    flow, patches = (Upscaler("dhn_x4", device="cpu", matching=matching) for matching in ("flow", "patches"))
    with tempfile.TemporaryDirectory() as directory:
        views = shutil.copytree(scene_directory, Path(directory, "views"), ignore=shutil.ignore_patterns("target.*"))
        small_library = ReferenceLibrary.build(views, Path(directory, "small.index"))
        small_library.update(distractor_directory)
        pad_library(shutil.copy(small_library.path, Path(directory, "large.index")), distractor_directory)
        large_library = ReferenceLibrary.build(views, Path(directory, "large.index"))
        print_gains(scenes, flow, patches, [small_library, large_library])
        print_latencies(scenes, flow, patches, large_library, weights)


if __name__ == "__main__":
    run_command(main)
