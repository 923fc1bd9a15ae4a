"""Segments: runs of frames that are encoded independently. Each is complete or absent, so a job resumes from them."""

import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice
from os import fsencode
from pathlib import Path

import av
from filelock import FileLock, Timeout

from engines.utils.files import hash_bytes, stage_atomic_write
from sdk.errors import OptionError
from sdk.upscaler import Upscaler
from sdk.video.encoder import write_video
from sdk.video.encoder_config import EncoderConfig

IndexedFrame = tuple[int, av.VideoFrame]
"""A frame and its index in the output."""

_MIN_LENGTH, _MAX_LENGTH = 16, 250
"""The maximum is x264's keyframe interval, so segments add no bits to a long video."""
_MIN_SEGMENT_COUNT = 4


def get_segment_length(frame_count: int) -> int:
    """Return the number of frames in each segment but the last."""
    return min(max(frame_count // _MIN_SEGMENT_COUNT + 1, _MIN_LENGTH), _MAX_LENGTH)


@dataclass(frozen=True)
class SegmentStore:
    """The segments of one input, model and set of options. Picklable."""

    directory: Path
    length: int
    config: EncoderConfig
    reuse: bool

    def get_path(self, index: int) -> Path:
        """Return the path of segment `index`."""
        return self.directory / f"{index:06}.segment"

    def list_indices(self, frame_count: int) -> range:
        """Return the indices of the segments of a video of `frame_count` frames."""
        return range(-(-frame_count // self.length))

    def list_finished(self) -> set[int]:
        """Return the indices of the segments that exist."""
        return {int(path.stem) for path in self.directory.glob("*.segment")}

    def write_segments(
        self,
        frames: Iterable[IndexedFrame],
        upscaler: Upscaler,
        on_frame: Callable[[], None] = lambda: None,
        on_segment: Callable[[], None] = lambda: None,
    ) -> None:
        """Upscale and store `frames`, which are those of whole segments."""
        segment_indices = deque[int]()

        def record_indices() -> Iterator[av.VideoFrame]:
            for index, frame in frames:
                if index % self.length == 0:
                    segment_indices.append(index // self.length)
                yield frame

        def count_frames(first: av.VideoFrame, results: Iterator[av.VideoFrame]) -> Iterator[av.VideoFrame]:
            yield first
            on_frame()
            for frame in islice(results, self.length - 1):
                yield frame
                on_frame()

        with closing(upscaler.stream(record_indices(), reuse=self.reuse)) as results:
            for first in results:
                with stage_atomic_write(self.get_path(segment_indices.popleft())) as partial:
                    write_video(partial, count_frames(first, results), self.config)
                on_segment()


@contextmanager
def lock_work_directory(output: Path) -> Iterator[Path]:
    """Hold a hidden directory beside `output`. It is removed after success, or if it has no finished segment."""
    directory = output.absolute().with_name(f".sr-upscale-{hash_bytes(fsencode(output.name))[:16]}")
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(directory / "lock").acquire(blocking=False)
    except Timeout as error:
        raise OptionError(f"Another job is writing {output}. Wait for it, or choose another output.") from error
    has_succeeded = False
    try:
        with lock:
            yield directory
        has_succeeded = True
    finally:
        if has_succeeded or not any(directory.glob("*/*.segment")):
            shutil.rmtree(directory)
