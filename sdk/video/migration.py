"""Resuming a job that version 0.1 interrupted. Its segments are the same, but their directory has another name."""

from dataclasses import replace
from itertools import product
from pathlib import Path

import av
from av.video.reformatter import ChromaLocation, ColorPrimaries, ColorRange, ColorTrc

from engines.utils.files import hash_bytes, hash_file
from sdk.video.segments import SegmentStore
from sdk.video.source import SourceSpec, VideoSource

_TAG_ENUMS = {
    "color_primaries": ColorPrimaries,
    "color_trc": ColorTrc,
    "color_range": ColorRange,
    "chroma_location": ChromaLocation,
}


def adopt_version_1_segments(store: SegmentStore, spec: SourceSpec, model_key: tuple[str, str]) -> None:
    """Move into `store` the segments that version 0.1 wrote for the same job, as far as their frames are the same."""
    options, work_directory = spec.options, store.directory.parent
    has_others = any(path.parent != store.directory for path in work_directory.glob("*/*.segment"))
    if not has_others or options.filters or options.start or options.duration:
        return
    if not (isinstance(spec.location, Path) and spec.location.is_file()):
        return
    for name in _list_directory_names(store, hash_file(spec.location), model_key):
        old_store = replace(store, directory=work_directory / name)
        if finished := old_store.list_finished():
            for index in finished & set(_list_unchanged_segments(store, spec, max(finished) + 1)):
                old_store.get_path(index).replace(store.get_path(index))


def _list_directory_names(store: SegmentStore, file_hash: str, model_key: tuple[str, str]) -> list[str]:
    """The key was a `repr`, in which a color tag is an integer if the file has it, and an enum member if assumed."""
    config, names = store.config, []
    spellings = [
        [value, *(member for member in _TAG_ENUMS.get(name, ()) if member == value)]
        for name, value in config.color_tags.items()
    ]
    for values in product(*spellings):
        encoding = (
            f"Encoding(container={config.container!r}, codec={config.codec!r}, options={config.options!r}, "
            f"layout={config.pixel_format!r}, height={config.height}, width={config.width}, "
            f"rate={config.frame_rate!r}, pixel_aspect={config.pixel_aspect!r}, "
            f"tags={dict(zip(config.color_tags, values, strict=True))!r})"
        )
        key = f"(1, {file_hash!r}, {model_key!r}, {encoding}, {store.length}, {av.library_versions!r})"
        names.append(hash_bytes(key.encode())[:24])
    return names


def _list_unchanged_segments(store: SegmentStore, spec: SourceSpec, segment_count: int) -> range:
    """Version 0.1 neither cropped, deinterlaced nor padded. Return the segments before the first frame that is."""
    unfiltered_spec = replace(spec, options=replace(spec.options, deinterlace="off"), cadence=None)
    with VideoSource(spec) as source, VideoSource(unfiltered_spec) as unfiltered:
        if "frame_cropping" in source.demuxer.video.cctx.coded_side_data:
            return range(0)
        for index, frame, decoded in zip(
            range(segment_count * store.length), source.clip.frames, unfiltered.clip.frames, strict=False
        ):
            is_padded = frame.opaque or frame.width != frame.height * store.config.input_aspect
            if is_padded or abs((frame.time or 0) - (decoded.time or 0)) > 1e-6:
                return range(index // store.length)
    return range(segment_count)
