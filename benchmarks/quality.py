"""The scores of the pretrained models, as Markdown: `python -m benchmarks.quality DATA [SECTION...]`."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Annotated

import numpy as np
from PIL import Image
from typer import Argument, Option

from benchmarks.timing import print_markdown
from sdk import Upscaler
from sdk.commands.console import run_command
from sdk.evaluation.dataset import Dataset, InputOptions
from sdk.evaluation.images import (
    Scores,
    UpscaleFunction,
    average_metrics,
    create_lpips_metrics,
    evaluate_dataset,
    evaluate_image,
)
from sdk.evaluation.report import format_table_rows
from sdk.evaluation.suite import DEFAULT_FRAME_COUNT
from sdk.evaluation.video import evaluate_video
from sdk.imaging.degradation_profiles import load_profile
from sdk.imaging.resize import resize_bicubic
from sdk.utils.validation import validate_choice

PEER_LABEL, PEER_SCALE = "Real-ESRGAN general x4 v3", 4

_CRF = 28
_TEST_SETS = ("Set5", "Set14", "B100")
_DETAIL_KEYS = ("psnr", "edge_sharpness", "excess_detail")
_DATA_HELP = "Has bench/{Set5,Set14,B100}, scenes/, video/*.mp4 and peers/upscayl-lite-4x.{param,bin}."


def upsample_lanczos(image: np.ndarray, scale: int) -> np.ndarray:
    """Return `image` upsampled by Pillow's Lanczos filter."""
    size = scale * image.shape[1], scale * image.shape[0]
    return np.asarray(Image.fromarray(image).resize(size, Image.Resampling.LANCZOS))


@cache
def load_upscaler(model: str, detail: float = 1.0) -> Upscaler:
    """Return one `Upscaler` for each model and `detail`, with the default backend and precision."""
    return Upscaler(model, detail=detail)


@dataclass(frozen=True)
class QualityBenchmark:
    """The sections, at one scale."""

    data_directory: Path
    scale: int
    max_image_count: int | None
    frame_count: int

    def print_fidelity(self) -> None:
        """Print the PSNR of the models that synthesize no texture, on bicubic inputs."""
        methods = self._create_bicubic() | self._load("fast") | self._load("dhn") | self._load("dtsn", detail=0)
        datasets = {name: self._open_dataset(f"bench/{name}") for name in _TEST_SETS}
        datasets["buildings"] = self._open_dataset("scenes", excluded_prefix="vgg_")
        columns = [evaluate_dataset(dataset, methods) for dataset in datasets.values()]
        print_markdown(
            ["PSNR, dB", *(f"{name} ({len(dataset.samples)})" for name, dataset in datasets.items())],
            ([label, *(f"{column[label]['psnr']:.2f}" for column in columns)] for label in methods),
        )

    def print_texture(self) -> None:
        """Print `dtsn` against its deterministic stage, on bicubic inputs."""
        methods, dataset = self._load("dtsn", detail=0) | self._load("dtsn"), self._open_dataset("bench/B100")
        scores = evaluate_dataset(dataset, methods, {"lpips_half": create_lpips_metrics()["lpips_half"]})
        _print_comparison(f"B100 ({len(dataset.samples)})", scores, (*_DETAIL_KEYS, "lpips_half"))

    def print_restoration(self) -> None:
        """Print `restore` against the peer, or at other scales against Lanczos, under the profile `photo`."""
        baselines: dict[str, UpscaleFunction] = {"Lanczos": partial(upsample_lanczos, scale=self.scale)}
        if self.scale == PEER_SCALE:
            from benchmarks.peers import wrap_ncnn

            baselines[PEER_LABEL] = wrap_ncnn(self.data_directory / "peers" / "upscayl-lite-4x.param")
        methods = baselines | self._load("restore")
        dataset = self._open_dataset("bench/B100", InputOptions(profile=load_profile("photo")))
        scores = evaluate_dataset(dataset, methods)
        _print_comparison(f"B100 ({len(dataset.samples)}), `photo`", scores, _DETAIL_KEYS)

    def print_clips(self) -> None:
        """Print the PSNR, and the flicker relative to bicubic's, on H.264 inputs."""
        methods = self._create_bicubic() | self._load("fast") | self._load("restore")
        methods |= self._load("dtsn", detail=0) | self._load("dtsn")
        rows = []
        for path in sorted((self.data_directory / "video").glob("*.mp4")):
            scores = evaluate_video(path, methods, self.scale, self.frame_count, _CRF).scores
            base_flicker = scores["bicubic"].get("flicker")
            cells = (
                f"{row['psnr']:.2f}" + (f", {row['flicker'] / base_flicker:.2f}×" if base_flicker else "")
                for row in scores.values()
            )
            rows.append([f"`{path.stem}`", *cells])
        print_markdown([f"CRF {_CRF}: PSNR, flicker", *methods], rows)

    def print_references(self) -> None:
        """Print `dhn` with and without each scene's references, on bicubic inputs."""
        ((label, run),) = self._load("dhn").items()
        dataset, labels = self._open_dataset("scenes"), (f"{label}, no references", label)
        scores = average_metrics(
            evaluate_image(
                dataset, sample, {labels[0]: run, labels[1]: partial(run, references=sample.reference_paths)}
            ).scores
            for sample in dataset.samples
        )
        _print_comparison(f"scenes ({len(dataset.samples)})", scores, _DETAIL_KEYS)

    def _create_bicubic(self) -> dict[str, UpscaleFunction]:
        return {"bicubic": partial(resize_bicubic, factor=self.scale)}

    def _load(self, family: str, detail: float = 1.0) -> dict[str, Callable[..., np.ndarray]]:
        """Return the model's `run` by its label, which names the precision."""
        upscaler = load_upscaler(f"{family}_x{self.scale}", detail)
        suffix = "" if detail == 1 else f", `detail={detail:g}`"
        return {f"`{upscaler.info.model}`{suffix} ({upscaler.info.precision})": upscaler.run}

    def _open_dataset(self, name: str, options: InputOptions | None = None, excluded_prefix: str = "") -> Dataset:
        dataset = Dataset(self.data_directory / name, self.scale, options)
        samples = [s for s in dataset.samples if not (excluded_prefix and s.name.startswith(excluded_prefix))]
        dataset.samples = samples[: self.max_image_count]
        return dataset


_SECTIONS = {
    "fidelity": QualityBenchmark.print_fidelity,
    "texture": QualityBenchmark.print_texture,
    "restoration": QualityBenchmark.print_restoration,
    "clips": QualityBenchmark.print_clips,
    "references": QualityBenchmark.print_references,
}


def _print_comparison(title: str, scores: Mapping[str, Scores], keys: Sequence[str]) -> None:
    """Print `scores`, then those of the last method relative to the one before it."""
    *_, base, label = scores

    def format_change(key: str) -> str:
        value, base_value = scores[label][key], scores[base][key]
        if key == "psnr":
            return f"{value - base_value:+.2f} dB"
        return f"{value / base_value:.2f}×" if base_value else ""

    headings, *rows = format_table_rows(scores, keys)
    print_markdown([title, *headings[1:]], [*rows, ["the last, relative to the one before", *map(format_change, keys)]])


def main(
    data_directory: Annotated[Path, Argument(metavar="DATA", help=_DATA_HELP, exists=True, file_okay=False)],
    sections: Annotated[list[str] | None, Argument(help=f"Of: {', '.join(_SECTIONS)}.  [default: all]")] = None,
    scales: Annotated[list[int] | None, Option("--scale", min=2, max=4, help="Repeatable.  [default: 4]")] = None,
    max_image_count: Annotated[int | None, Option("--limit", min=1, help="Score the first N of each set.")] = None,
    frame_count: Annotated[int, Option("--frames", min=2, help="Frames of each clip.")] = DEFAULT_FRAME_COUNT,
) -> None:
    """Score the pretrained models at their default precision. A heading gives the number of images in parentheses."""
    logging.getLogger("sdk").setLevel(logging.ERROR)
    for section in [validate_choice("section", name, list(_SECTIONS)) for name in sections or _SECTIONS]:
        for scale in scales or [PEER_SCALE]:
            print(f"### {section.capitalize()} at ×{scale}\n")
            _SECTIONS[section](QualityBenchmark(data_directory, scale, max_image_count, frame_count))


if __name__ == "__main__":
    run_command(main)
