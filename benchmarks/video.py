"""Video jobs against their parts and a plain loop: `python -m benchmarks.video CLIP`."""

import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Annotated, Any

import av
import numpy as np
from typer import Argument, Option

from benchmarks.timing import FRAME, measure_seconds, print_markdown, wrap_onnxruntime
from sdk import Upscaler, upscale_video
from sdk.commands.console import run_command
from sdk.evaluation.benchmark import monitor_memory
from sdk.loader import resolve_model
from sdk.utils.validation import validate_choice
from sdk.video.encoder import write_video
from sdk.video.encoder_config import EncoderConfig, resolve_encoder_config
from sdk.video.options import VideoOptions
from sdk.video.source import SourceSpec, VideoSource, open_clip

_MODEL = "fast_x4"
_PARTS = ("decoding alone", "upscaling alone", "encoding alone")


def decode_frames(path: Path) -> Iterator[av.VideoFrame]:
    """Yield the frames of `path` with PyAV alone."""
    with av.open(path) as container:
        yield from container.decode(video=0)


def get_encoder_config(path: Path, scale: int, **options: Any) -> EncoderConfig:
    """Return the parameters with which a job would write `path` as MP4."""
    with VideoSource(SourceSpec(path, VideoOptions(**options)).detect_cadence()) as source:
        return resolve_encoder_config(source, scale, Path("out.mp4"), "mp4", is_transparent=False)


def write_input(
    path: Path, source: Path, frames: Iterable[av.VideoFrame], size: tuple[int, int] = FRAME, crf: int = 20
) -> Path:
    """Write `frames` of the clip `source`, resized to `size`."""
    write_video(path, frames, get_encoder_config(source, 1, height=size[0], width=size[1], crf=crf))
    return path


def write_interlaced_input(path: Path, progressive: Path) -> Path:
    """Write the frames of `progressive` as the fields of half as many."""
    config = get_encoder_config(progressive, 1, crf=20)
    images = np.stack([frame.to_ndarray(format="rgb24") for frame in decode_frames(progressive)])
    woven = images[:-1:2]
    woven[:, 1::2] = images[1::2, 1::2]
    frames = (av.VideoFrame.from_ndarray(image, "rgb24") for image in woven)
    write_video(path, frames, replace(config, frame_rate=config.frame_rate / 2))
    return path


def measure_times(function: Callable[[], object]) -> np.ndarray:
    """Return the elapsed time and the CPU time of all threads, in seconds. Other load affects the second much less."""
    start = time.process_time()
    return np.array([measure_seconds(function), time.process_time() - start])


def measure_min_times[Key](functions: Mapping[Key, Callable[[], object]], round_count: int) -> dict[Key, np.ndarray]:
    """Return the best times of each function. They take turns, so that a change in load affects all of them."""
    rounds = [{key: measure_times(function) for key, function in functions.items()} for _ in range(round_count)]
    return {key: np.min([times[key] for times in rounds], axis=0) for key in functions}


def run_plain_loop(path: Path, output_path: Path, network: Callable[[Any], Any], config: EncoderConfig) -> None:
    """Decode, upscale in RGB and encode in one thread, as a short script would."""
    with av.open(output_path, "w") as output:
        stream = output.add_stream(config.codec, config.frame_rate, dict(config.options))
        stream.cctx.height, stream.cctx.width, stream.cctx.thread_type = config.height, config.width, "AUTO"
        for frame in decode_frames(path):
            result = network(frame.to_ndarray(format="rgb24"))
            output.mux(stream.encode(av.VideoFrame.from_ndarray(result, "rgb24")))
        output.mux(stream.encode(None))


def benchmark_job(path: Path, title: str, round_count: int, *, has_plain_loop: bool) -> None:
    """Print the time of `upscale_video` against the sum of decoding, upscaling and encoding."""
    upscaler, config, output = Upscaler(_MODEL, device="cpu"), get_encoder_config(path, 4), path.with_name("out.mp4")
    with open_clip(path) as clip:
        inputs = list(clip.frames)
    outputs = list(upscaler.stream(inputs))
    part_functions = (
        lambda: deque(decode_frames(path), maxlen=0),
        lambda: deque(upscaler.stream(inputs), maxlen=0),
        partial(write_video, output, outputs, config),
    )
    functions = dict(zip(_PARTS, part_functions, strict=True))
    functions["`upscale_video`"] = partial(upscale_video, path, output, upscaler=upscaler)
    times = measure_min_times(functions, round_count)
    if has_plain_loop:
        network = wrap_onnxruntime(resolve_model(_MODEL).model.graphs["deterministic"]["fp32"])
        times["a plain PyAV and ONNX Runtime loop"] = measure_times(
            partial(run_plain_loop, path, output, network, config)
        )
    total = sum(times[name] for name in _PARTS)
    rows = (
        [name, f"{1000 * pair[0] / len(inputs):.1f}", *(f"{ratio:.2f}" for ratio in pair / total)]
        for name, pair in times.items()
    )
    headings = [f"{_MODEL}, {title} 480×270 to 1080p", "ms an output frame", "the three parts = 1", "in CPU time"]
    print_markdown(headings, rows)


def benchmark_reuse(source: Path, directory: Path, frame_count: int, round_count: int) -> None:
    """Print the speedup from `reuse` on a clip with and without repeated frames."""
    upscaler, frames, rows = Upscaler(_MODEL, device="cpu"), list(islice(decode_frames(source), frame_count)), []
    upscaler.warmup(*FRAME)
    doubled = [frame for frame in frames[: frame_count // 2] for _ in range(2)]
    for name, clip_frames in {"every frame doubled": doubled, "no frame repeated": frames}.items():
        path = write_input(directory / "reuse.mp4", source, clip_frames, crf=0)
        inputs = list(decode_frames(path))
        functions = (
            lambda reuse, inputs=inputs: deque(upscaler.stream(inputs, reuse=reuse), maxlen=0),
            partial(upscale_video, path, directory / "out.mp4", upscaler=upscaler),
        )
        variants = ({reuse: partial(function, reuse=reuse) for reuse in (False, True)} for function in functions)
        times = [measure_min_times(variant, round_count) for variant in variants]
        rows.append([f"{_MODEL}, {name}", *(f"{pair[False][0] / pair[True][0]:.2f}" for pair in times)])
    print_markdown(["speed with reuse, without = 1", "`stream`", "`upscale_video`"], rows)


def benchmark_memory(source: Path, directory: Path) -> None:
    """Print the peak memory of a job at two lengths."""
    upscaler, frames, rows = Upscaler(_MODEL, device="cpu"), list(islice(decode_frames(source), 100)), []
    for frame_count in (500, 5000):
        path = write_input(directory / "long.mp4", source, islice(cycle(frames), frame_count), (54, 96))
        with monitor_memory() as samples:
            upscale_video(path, directory / "out.mp4", upscaler=upscaler, deinterlace="field")
        rows.append([frame_count, f"{max(samples) / 1e6:.0f}"])
    print_markdown(["frames of 96×54, deinterlaced", "peak MB"], rows)


def main(
    source: Annotated[Path, Argument(help="A clip with a moving camera. It is resized to 480×270.")],
    only: Annotated[str | None, Option(help="One table: memory, progressive, interlaced or reuse.")] = None,
    frames: Annotated[int, Option(min=2, help="The number of output frames of a timed job.")] = 200,
    rounds: Annotated[int, Option(min=1, help="The best of this many runs counts.")] = 3,
    plain_loop: Annotated[bool, Option(help="Also time a plain loop.")] = True,
) -> None:
    """Print Markdown tables of the speed and memory of video jobs."""
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        path = write_input(directory / "in.mp4", source, islice(decode_frames(source), frames))
        benchmarks = {
            "memory": partial(benchmark_memory, source, directory),
            "progressive": partial(benchmark_job, path, "progressive", rounds, has_plain_loop=plain_loop),
            "interlaced": lambda: benchmark_job(
                write_interlaced_input(directory / "fields.mp4", path), "interlaced", rounds, has_plain_loop=False
            ),
            "reuse": partial(benchmark_reuse, source, directory, frames // 2, rounds),
        }
        for key in [validate_choice("--only", only, list(benchmarks))] if only else benchmarks:
            benchmarks[key]()


if __name__ == "__main__":
    run_command(main)
