"""Mapping input files to output paths. No output replaces an input or another output."""

import logging
import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from sdk.batch.inputs import InputFile, SkippedPath, classify_file, scan_directory
from sdk.errors import NotFoundError, OptionError
from sdk.image_io.discovery import is_image_path
from sdk.image_io.formats import OUTPUT_SUFFIXES
from sdk.video.containers import (
    OUTPUT_FORMATS,
    Location,
    Url,
    get_default_output_suffix,
    is_image_sequence,
    is_stream,
    is_video,
    parse_location,
)

log = logging.getLogger(__name__)

_WRITABLE_SUFFIXES = (*OUTPUT_SUFFIXES, *OUTPUT_FORMATS)
_FALLBACK_SUFFIXES = {
    ".mpo": ".jpg",
    **dict.fromkeys([".psd", ".dcx", ".pfm", ".fit", ".fits"], ".tif"),
}
"""For read-only formats whose pages, CMYK or floats PNG could not store, or that are JPEG."""
_FILE_SUFFIX = re.compile(r"\.[a-z][a-z0-9]{2,3}", re.IGNORECASE)


@dataclass(frozen=True)
class FileTask:
    """One input file and its output file."""

    source: Path
    output_path: Path
    is_video: bool


@dataclass(frozen=True)
class StreamTask:
    """A video whose input or output is a pipe, a URL or an image sequence."""

    source: Location
    output: Location


@dataclass(frozen=True)
class BatchPlan:
    """The work of one job: file tasks, or one stream task."""

    output: Location
    tasks: list[FileTask] = field(default_factory=list)
    stream_task: StreamTask | None = None
    skipped: list[SkippedPath] = field(default_factory=list)
    output_directory: Path | None = None
    """`output`, if that is a directory."""


def plan_batch(input_names: Sequence[str], output_name: str, output_format: str | None = None) -> BatchPlan:
    """Find the input files and choose their output paths.

    Args:
        input_names: Files, directories, URLs, sequence patterns or `-`, as the user typed them.
        output_name: One of those for a single input, or a directory, which mirrors the directories of the inputs.
        output_format: A suffix without its dot. It applies to the images or to the videos, whichever it can store.

    Raises:
        NotFoundError: An input does not exist.
        OptionError: The output or the format does not fit the inputs.
    """
    inputs, output = list(map(parse_location, input_names)), parse_location(output_name)
    suffix = _parse_format(output_format)
    paths = [source for source in inputs if isinstance(source, Path) and not _is_stream_or_sequence(source)]
    for path in paths:
        if not path.exists():
            raise NotFoundError(f"The input {path} does not exist. Check the path.")
    if isinstance(output, Path) and _is_output_directory(output, output_name, paths):
        if streams := [source for source in inputs if source not in paths]:
            raise OptionError(
                f"-o is the directory {output}, but the input {streams[0]} needs a video file or - as -o."
            )
        plan = _plan_directory(paths, output, suffix)
    elif len(inputs) > 1 or any(path.is_dir() for path in paths):
        raise OptionError(f"-o {output} is one file, but there are several inputs. Pass a directory.")
    else:
        plan = _plan_single_output(inputs[0], output, suffix)
    _validate_inputs_are_kept(plan.tasks)
    return plan


def _is_stream_or_sequence(location: Location) -> bool:
    return is_stream(location) or is_image_sequence(location)


def _parse_format(output_format: str | None) -> str | None:
    suffix = output_format and "." + output_format.lower().lstrip(".")
    if suffix is not None and suffix not in _WRITABLE_SUFFIXES:
        names = ", ".join(suffix[1:] for suffix in _WRITABLE_SUFFIXES)
        raise OptionError(f"--format is {output_format!r}, expected one of {names}.")
    return suffix


def _is_output_directory(output: Path, output_name: str, inputs: Sequence[Path]) -> bool:
    """Return whether `output` is a directory. Raise if it looks like a file in a format that cannot be written."""
    if not is_stream(output) and (output.is_dir() or output_name.endswith(("/", os.sep))):
        return True
    if _is_stream_or_sequence(output) or output.suffix.lower() in _WRITABLE_SUFFIXES:
        return False
    has_file_suffix = _FILE_SUFFIX.fullmatch(output.suffix) and len(inputs) == 1 and not inputs[0].is_dir()
    if output.exists() or has_file_suffix or is_image_path(output) or is_video(output):
        raise OptionError(
            f"-o {output} is not a directory, and its suffix {output.suffix!r} is not a format that can be written. "
            f"Use one of {', '.join(_WRITABLE_SUFFIXES)}, or end the name of a new directory with {os.sep}."
        )
    return True


def _plan_single_output(source: Location, output: Location, suffix: str | None) -> BatchPlan:
    formats: dict[str, object] = {**OUTPUT_SUFFIXES, **OUTPUT_FORMATS}
    output_suffix = output.suffix.lower() if isinstance(output, Path) else ""
    if suffix and output_suffix and formats[suffix] != formats.get(output_suffix):
        raise OptionError(f"--format {suffix[1:]} contradicts -o {output}. Omit --format, or pass a directory as -o.")
    if isinstance(source, Url) or isinstance(output, Url) or _is_stream_or_sequence(source) or is_stream(output):
        return BatchPlan(output, stream_task=StreamTask(source, output))
    is_video_source = classify_file(source).is_video
    # For a still image, an output such as "50%discount.png" is a file name.
    if is_image_sequence(output) and (is_video_source or source.suffix.lower() == ".gif"):
        return BatchPlan(output, stream_task=StreamTask(source, output))
    return BatchPlan(output, [FileTask(source, output, is_video_source or output_suffix in OUTPUT_FORMATS)])


def _plan_directory(inputs: Sequence[Path], output: Path, suffix: str | None) -> BatchPlan:
    paths = {Path(os.path.abspath(path)): path for path in inputs}  # noqa: PTH100  (a symbolic link keeps its name)
    root = os.path.commonpath([path if path.is_dir() and len(paths) == 1 else path.parent for path in paths])
    files, skipped = dict[Path, InputFile](), list[SkippedPath]()
    for absolute_path, path in paths.items():
        found, ignored = scan_directory(path, output) if path.is_dir() else ([classify_file(path)], [])
        # Keyed by the mirrored path, so that a file that is named twice counts once.
        files |= {output / absolute_path.relative_to(root) / file.path.relative_to(path): file for file in found}
        skipped += ignored

    requested_paths = {path: _replace_suffix(path, file, suffix) for path, file in files.items()}
    tasks = [
        FileTask(files[path].path, output_path, output_path.suffix.lower() in OUTPUT_FORMATS)
        for path, output_path in _resolve_collisions(requested_paths).items()
    ]
    unaffected_count = sum(task.output_path.suffix != suffix for task in tasks) if suffix else 0
    if suffix and tasks and unaffected_count == len(tasks):
        raise OptionError(
            f"--format {suffix[1:]} is a video format, but the inputs are images. Use an image format such as png."
            if suffix in OUTPUT_FORMATS
            else f"--format {suffix[1:]} is an image format, but the inputs are videos. Use mp4 or mkv, "
            f"or write an image sequence with -o {output / 'frame_%05d.png'}."
        )
    if suffix and unaffected_count:
        kind = "images" if suffix in OUTPUT_FORMATS else "videos"
        log.info(
            "--format %s does not apply to %s, so %d of the files keep their format.",
            suffix[1:],
            kind,
            unaffected_count,
        )
    sources = {task.source for task in tasks}
    skipped = [entry for entry in dict.fromkeys(skipped) if entry.path not in sources]
    return BatchPlan(output, tasks, skipped=skipped, output_directory=output)


def _replace_suffix(path: Path, file: InputFile, requested_suffix: str | None) -> Path:
    """Return `path` with the requested suffix if that applies to `file`, else with one that can be written."""
    current = path.suffix.lower()
    if requested_suffix in OUTPUT_FORMATS and (file.is_video or current == ".gif"):
        suffix = requested_suffix
    elif file.is_video:
        suffix = get_default_output_suffix(path)
    elif requested_suffix in OUTPUT_SUFFIXES:
        suffix = requested_suffix
    else:
        suffix = path.suffix if current in OUTPUT_SUFFIXES else _FALLBACK_SUFFIXES.get(current, ".png")
    # An unknown suffix may be part of the name, as in "scan 1.2".
    return path.with_suffix(suffix) if is_image_path(path) or is_video(path) else path.with_name(path.name + suffix)


def _resolve_collisions(requested_paths: Mapping[Path, Path]) -> dict[Path, Path]:
    """Append the new suffix where replacing the old one would collide: `a.jpg` next to `a.png` becomes `a.jpg.png`.

    Paths are compared without case, as many file systems do.
    """
    request_counts = Counter(str(path).casefold() for path in requested_paths.values())
    reserved = {str(path).casefold() for path in requested_paths} | set(request_counts)
    output_paths = {}
    for mirrored_path, requested_path in requested_paths.items():
        path = requested_path
        if path != mirrored_path and request_counts[str(path).casefold()] > 1:
            path = mirrored_path
            while str(path).casefold() in reserved:
                path = path.with_name(path.name + requested_path.suffix)
            reserved.add(str(path).casefold())
        output_paths[mirrored_path] = path
    return output_paths


def _validate_inputs_are_kept(tasks: Sequence[FileTask]) -> None:
    sources = {_get_file_identity(task.source) for task in tasks} - {None}
    for task in tasks:
        if _get_file_identity(task.output_path) in sources:
            raise OptionError(f"The output would replace the input {task.output_path}. Pass a different -o.")


def _get_file_identity(path: Path) -> tuple[int, int] | None:
    """Return a value that is equal for all links to one file, or `None` if there is no file."""
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises for a long name in 3.12)
        return None
    status = path.stat()
    return status.st_dev, status.st_ino
