"""Classifying input files as images, videos, or neither."""

import re
from dataclasses import dataclass
from pathlib import Path

from sdk.image_io.discovery import is_image_path, list_directory
from sdk.image_io.reader import has_image_signature
from sdk.video.containers import is_video

_OWN_FILE_NAME = re.compile(r"\.sr-upscale[.-].*|\.[0-9a-f]+\.partial(\.lock)?")
"""The journal, the lock, video work directories and unfinished outputs."""


@dataclass(frozen=True)
class InputFile:
    """A file to upscale."""

    path: Path
    is_video: bool


@dataclass(frozen=True)
class SkippedPath:
    """An entry of an input directory that is not upscaled."""

    path: Path
    reason: str


def classify_file(path: Path) -> InputFile:
    """Classify a file that the user named. If its type is unknown, the image reader reports that."""
    return _identify_file(path) or InputFile(path, is_video=False)


def scan_directory(directory: Path, output_directory: Path) -> tuple[list[InputFile], list[SkippedPath]]:
    """Return the images and videos in and below `directory`, and every other entry except `output_directory`."""
    listing = list_directory(directory, excluded_directory=output_directory)
    files, skipped = [], []
    for path in listing.files:
        try:
            if path.exists() and not path.is_file():  # Opening a FIFO would block.
                file, reason = None, "not a regular file"
            else:
                file, reason = _identify_file(path), "not an image or video in a supported format"
        except OSError as error:
            file, reason = None, f"cannot be read: {error.strerror}"
        if file:
            files.append(file)
        else:
            skipped.append(SkippedPath(path, reason))
    skipped += [SkippedPath(path, "hidden") for path in listing.hidden_paths if not _OWN_FILE_NAME.fullmatch(path.name)]
    skipped += [SkippedPath(path, "another path to a listed directory") for path in listing.duplicate_directories]
    return files, skipped


def _identify_file(path: Path) -> InputFile | None:
    """Classify `path` by its suffix or, if that is unknown, by its content."""
    if is_video(path) or is_image_path(path):
        return InputFile(path, is_video(path))
    if not path.is_file():
        return None
    if has_image_signature(path):
        return InputFile(path, is_video=False)
    from sdk.video.av_io import is_video_file

    return InputFile(path, is_video=True) if is_video_file(path) else None
