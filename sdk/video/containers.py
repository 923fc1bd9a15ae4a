"""The locations of video inputs and outputs, and their container formats. Importing this loads no video library."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from sdk.errors import OptionError

STDIO_PATH = Path("-")
Y4M, MPEG_TS, IMAGE_SEQUENCE = "yuv4mpegpipe", "mpegts", "image2"
"""FFmpeg's format names."""
OUTPUT_FORMATS = {
    ".mp4": "mp4", ".m4v": "mp4", ".mov": "mov", ".mkv": "matroska", ".webm": "webm", ".y4m": Y4M, ".ts": MPEG_TS,
}  # fmt: skip
"""The muxer of each output suffix."""
INPUT_SUFFIXES = (
    *OUTPUT_FORMATS, ".avi", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".m2v", ".vob", ".mxf", ".dv", ".flv", ".f4v",
    ".wmv", ".asf", ".ogv", ".3gp", ".3g2", ".nut", ".ivf", ".rm", ".rmvb", ".wtv", ".divx", ".qt",
)  # fmt: skip
"""Suffixes that identify a video without probing. `av_io.is_video_file` recognizes the other formats."""
SEQUENCE_ENCODERS = {
    ".png": "png", ".tif": "tiff", ".tiff": "tiff", ".dpx": "dpx", ".exr": "exr", ".jpg": "mjpeg", ".jpeg": "mjpeg",
}  # fmt: skip
"""The encoder of each suffix of an output image sequence."""
SEQUENCE_PATTERN = re.compile(r"([^%]*)(%(?:0\d{1,2})?d)([^%]*)")
"""Splits a file name into its prefix, its printf-style frame number and its suffix."""

_SEQUENCE_INPUT_SUFFIXES = (*SEQUENCE_ENCODERS, ".bmp", ".tga", ".webp", ".ppm", ".pgm", ".jp2")
_URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://([^/?#]*)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Url:
    """A network address. `str` and `repr` omit the user information, path and query, which may hold credentials."""

    address: str = field(repr=False)

    def __str__(self) -> str:
        match = _URL_PATTERN.fullmatch(self.address)
        assert match
        scheme, authority, remainder = match.groups()
        if "@" in remainder:  # An unescaped password may contain "/", so `authority` may be a part of it.
            return f"{scheme}://..."
        return f"{scheme}://{authority.rpartition('@')[2]}{'/...' if remainder.strip('/') else ''}"


Location = Path | Url


def parse_location(value: str | os.PathLike[str]) -> Location:
    """Return a `Url` for a string of the form `scheme://...`, and a `Path` for anything else."""
    match = _URL_PATTERN.fullmatch(value) if isinstance(value, str) else None
    if not match:
        return Path(value)
    return Path(url2pathname(urlsplit(match[0]).path)) if match[1] == "file" else Url(match[0])


def is_stream(location: Location) -> bool:
    """Whether `location` can be read or written only once: `-`, a URL or a named pipe."""
    return isinstance(location, Url) or location == STDIO_PATH or location.is_fifo()


def is_image_sequence(location: Location) -> bool:
    """Whether `location` is a pattern such as `frame_%05d.png`, and not the name of an existing file."""
    return (
        isinstance(location, Path)
        and location.suffix.lower() in _SEQUENCE_INPUT_SUFFIXES
        and bool(SEQUENCE_PATTERN.fullmatch(location.name))
        and not location.exists()
    )


def is_video(location: Location) -> bool:
    """Whether the name of `location` identifies it as a video."""
    if isinstance(location, Url) or location == STDIO_PATH:
        return True
    return location.suffix.lower() in INPUT_SUFFIXES or is_image_sequence(location)


def get_default_output_suffix(source: Path) -> str:
    """Return the suffix of the output for `source` in an output directory."""
    return source.suffix if OUTPUT_FORMATS.get(source.suffix.lower(), MPEG_TS) != MPEG_TS else ".mp4"


def get_container_format(output: Location, container: str | None = None) -> str | None:
    """Return the muxer for `output`, or `None` for standard output without `container`, where the input decides."""
    if isinstance(output, Url) or output == STDIO_PATH:
        choices = ["ts"] if isinstance(output, Url) else ["y4m", "ts"]
        if container and container not in choices:
            raise OptionError(f"container (--format) must be {' or '.join(choices)} for {output}, got {container!r}.")
        return OUTPUT_FORMATS[f".{container}"] if container else MPEG_TS if isinstance(output, Url) else None
    suffix = output.suffix.lower()
    if is_image_sequence(output) and suffix in SEQUENCE_ENCODERS:
        return IMAGE_SEQUENCE
    if suffix not in OUTPUT_FORMATS:
        raise OptionError(
            f"output {output} has no video suffix. Expected one of {', '.join(OUTPUT_FORMATS)}, "
            f"or a pattern such as frame_%05d.png with one of {', '.join(SEQUENCE_ENCODERS)}."
        )
    if container and OUTPUT_FORMATS.get(f".{container}") != OUTPUT_FORMATS[suffix]:
        raise OptionError(f"container={container!r} contradicts the suffix of output {output}. Omit container.")
    return OUTPUT_FORMATS[suffix]
