"""Detecting a file that ends before the size or the duration that its header declares."""

import math
import struct
from pathlib import Path

import av
from av.container import InputContainer

from sdk.errors import InputError
from sdk.video.containers import Y4M, Location

_HEADER_SIZE = 2**16
_MATROSKA_SEGMENT_ID = bytes.fromhex("18538067")
_ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_NUT_INDEX_STARTCODE = bytes.fromhex("4e58dd672f23e64e")
_DV_SEQUENCE_SIZE = 24_000
"""Every DV frame is a multiple of two DIF sequences."""
_TOLERANCE_SECONDS = 0.15
_TOLERANCES = {"mov": math.inf, "mxf": 0.01}
"""An edit list makes the duration of MP4 independent of its packets. MXF counts its frames exactly."""
_SIZED_TOLERANCE_SECONDS = 1.0
"""For a file of the declared size, where only a zero-filled tail is left to detect."""


def validate_complete(
    location: Location, container: InputContainer, video: av.VideoStream, last_packet: av.Packet | None, end: float
) -> None:
    """Raise `InputError` if the input is truncated. Its packets have been read up to `end` seconds.

    MPEG-TS, MPEG-PS and elementary streams declare neither a size nor a duration, so any end is valid.
    """
    if not (size := container.size):
        return
    demuxer = container.format.name.partition(",")[0]
    declared_size = _get_declared_size(location, container, demuxer)
    duration = (container.duration or 0) / av.time_base if container.duration_estimation_method == "stream" else 0
    if demuxer == "avi":  # FFmpeg reduces the duration of an AVI file in proportion to its missing bytes.
        duration = video.frames * float(video.time_base) if declared_size else 0  # A piped file has placeholders.

    if (declared_size or 0) > size or (
        last_packet is not None and _has_partial_end(location, demuxer, last_packet, size)
    ):
        is_truncated = True
    else:
        tolerance = _TOLERANCES.get(demuxer, _SIZED_TOLERANCE_SECONDS if declared_size else _TOLERANCE_SECONDS)
        is_truncated = end < duration - tolerance
    if is_truncated:
        extent = f" of {duration:.2f} s, so {duration - end:.2f} s are missing" if duration > end else ""
        raise InputError(
            f"{location} is truncated: it is cut short at {end:.2f} s{extent}. "
            "Copy it again, or pass a duration (--duration) that ends a second earlier."
        )


def _has_partial_end(location: Location, demuxer: str, last_packet: av.Packet, size: int) -> bool:
    """Whether a format that declares no size ends within a frame, or lacks its trailer."""
    if demuxer in ("flv", "ivf", "mxf", "rm"):
        return last_packet.is_corrupt  # The last read was short.
    if demuxer == Y4M:
        return (last_packet.pos or 0) + last_packet.size < size
    if demuxer == "dv":
        return bool(size % _DV_SEQUENCE_SIZE)
    if not isinstance(location, Path) or demuxer not in ("gif", "apng", "nut", "ogg"):
        return False
    with location.open("rb") as file:
        file.seek(max(0, size - _HEADER_SIZE))
        tail = file.read()
        if demuxer == "nut":  # The index ends with its own length and a checksum.
            file.seek(max(0, size - int.from_bytes(tail[-12:-4])))
            return file.read(len(_NUT_INDEX_STARTCODE)) != _NUT_INDEX_STARTCODE
    if demuxer == "ogg":  # A page header of 27 bytes ends with the length of its table of segment sizes.
        page = tail[max(0, tail.rfind(b"OggS")) :]
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    return b"IEND" not in tail[-64:] if demuxer == "apng" else not (b"\0;" in tail[-64:] or tail.endswith(b"\0"))


def _get_declared_size(location: Location, container: InputContainer, demuxer: str) -> int | None:
    if demuxer == "mov":
        last_entries = [stream.index_entries[-1] for stream in container.streams if len(stream.index_entries)]
        return max((entry.pos + entry.size for entry in last_entries), default=None)
    if not isinstance(location, Path) or demuxer not in ("matroska", "avi", "asf"):
        return None
    with location.open("rb") as file:
        header = file.read(_HEADER_SIZE)
        if demuxer == "avi":  # Files over 1 GB are a series of RIFF chunks.
            size = 0
            while header[:4] == b"RIFF" and (chunk_size := int.from_bytes(header[4:8], "little")) not in (0, 2**32 - 1):
                size += 8 + chunk_size
                file.seek(size + size % 2)
                header = file.read(8)
            return size or None
    if demuxer == "asf":
        properties = header.partition(_ASF_FILE_PROPERTIES_GUID)[2]
        size, flags = struct.unpack_from("<24xQ40xI", properties.ljust(76, b"\0"))
        return None if flags & 1 else size or None  # Bit 0 marks a broadcast, whose size is invalid.
    prefix, _, segment = header.partition(_MATROSKA_SEGMENT_ID)
    length = 9 - int.from_bytes(segment[:1]).bit_length()  # The leading zeros give the length of an EBML integer.
    unknown_size = 2 ** (7 * length) - 1
    size = int.from_bytes(segment[:length]) & unknown_size
    return None if size in (0, unknown_size) else len(prefix) + len(_MATROSKA_SEGMENT_ID) + length + size
