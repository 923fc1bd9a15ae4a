"""Deinterlacing and inverse telecine, chosen by the content and revised where the content changes."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, groupby, islice

import av

from sdk.video.av_io import to_fraction
from sdk.video.filters.base import Clip
from sdk.video.filters.ffmpeg import get_frame_layout, run_graph
from sdk.video.filters.field_analysis import (
    PROGRESSIVE,
    PULLDOWN_PERIOD,
    WINDOW_LENGTH,
    Cadence,
    FieldAnalyzer,
    Observation,
    classify_window,
    confirm_interlace_flags,
)
from sdk.video.filters.field_matching import match_fields

log = logging.getLogger(__name__)

_MAX_PROBE_FRAME_COUNT = 600
_FILM_RATIO = Fraction(PULLDOWN_PERIOD - 1, PULLDOWN_PERIOD)
_MAX_FILM_RATE = 26
_MIN_FRAME_TICKS = 16
_MAX_SUBDIVIDED_TICK_RATE = 90_000
_FIELD_ORDER_NAMES = {"tff": ", top field first", "bff": ", bottom field first", None: ""}
_ACTIONS = {
    "progressive": "passed unchanged",
    "interlaced": "deinterlaced",
    "telecined": "inverse telecine",
    "soft-telecined": "pulldown flags ignored",
    "field-shifted": "fields matched",
}


def detect_cadence(frames: Iterable[av.VideoFrame], mode: str) -> Cadence:
    """Return the cadence with which to start. It reads `frames` up to the first conclusive motion."""
    if mode == "off":
        return PROGRESSIVE
    analyzer, observations, detected = FieldAnalyzer(), list[Observation](), None
    for frame in islice(frames, _MAX_PROBE_FRAME_COUNT):
        observations.append(analyzer.observe(frame))
        if len(observations) >= WINDOW_LENGTH and (detected := classify_window(observations[-WINDOW_LENGTH:])):
            break
    else:  # A short clip, or one with little motion.
        is_flagged = any(observation.is_flagged for observation in observations)
        min_count = min(max(2 if is_flagged else 4, len(observations) // 3), 8)
        detected = classify_window(observations, min_count) or confirm_interlace_flags(observations)
    detected = detected or PROGRESSIVE
    if mode == "auto" or (mode == "ivtc" and detected.scan_type == "soft-telecined"):
        return detected
    return Cadence("telecined" if mode == "ivtc" else "interlaced", detected.field_order)


def deinterlace(clip: Clip, mode: str, cadence: Cadence | None, *, is_broadcast: bool, logs_decisions: bool) -> Clip:
    """Return `clip` as progressive frames. `mode` is the option `deinterlace`.

    `cadence` is the result of `detect_cadence`. It is `None` for live input, whose frames are held back for analysis
    only if they are flagged as interlaced, or at the start of a broadcast format, which probing has already buffered.
    """
    frames, is_live = clip.frames, cadence is None
    if cadence is None:
        cadence = PROGRESSIVE
        if mode != "off" and (mode != "auto" or clip.first.interlaced_frame or is_broadcast):
            window = list(islice(frames, WINDOW_LENGTH))
            cadence, frames = detect_cadence(window, mode), chain(iter(window), frames)
    frame_ticks, time_base = 1 / (clip.frame_rate * clip.time_base), clip.time_base
    needs_finer_ticks = frame_ticks < _MIN_FRAME_TICKS if cadence == PROGRESSIVE else frame_ticks % 4
    if mode != "off" and needs_finer_ticks and time_base.denominator <= _MAX_SUBDIVIDED_TICK_RATE:
        time_base /= 4  # Film frames start on quarters of a video frame.
        frames = (_set_time_base(frame, time_base) for frame in frames)
    assigned = _track_cadence(frames, cadence, is_live=is_live) if mode == "auto" else ((cadence, f) for f in frames)

    def filter_runs() -> Iterator[av.VideoFrame]:
        last_pts: int | None = None
        for run_cadence, run in groupby(assigned, lambda item: item[0]):
            run_frames = (frame for _, frame in run)
            first = next(run_frames)
            if logs_decisions:
                _log_decision(clip, mode, run_cadence, first, is_change=last_pts is not None)
            for frame in _filter_run(chain([first], run_frames), run_cadence, mode, clip.frame_rate, time_base):
                assert frame.pts is not None
                frame.pts = last_pts = frame.pts if last_pts is None else max(frame.pts, last_pts + 1)
                yield frame

    return clip.replace_frames(filter_runs(), "deinterlacing", frame_rate=_get_output_rate(clip, mode, cadence))


def _get_output_rate(clip: Clip, mode: str, cadence: Cadence) -> Fraction:
    if cadence.scan_type == "interlaced" and mode != "frame":
        return 2 * clip.frame_rate
    is_pulled_down = cadence.scan_type == "soft-telecined" and clip.frame_rate > _MAX_FILM_RATE
    return clip.frame_rate * (_FILM_RATIO if is_pulled_down or cadence.scan_type == "telecined" else 1)


def _log_decision(clip: Clip, mode: str, cadence: Cadence, first: av.VideoFrame, *, is_change: bool) -> None:
    """Progressive video that is also flagged so is logged only at the debug level."""
    content = cadence.scan_type + _FIELD_ORDER_NAMES[cadence.field_order]
    if mode != "auto":
        content = f"deinterlace={mode}{_FIELD_ORDER_NAMES[cadence.field_order]}"
    elif cadence == PROGRESSIVE and first.interlaced_frame:
        content += ", although flagged as interlaced"
    log.log(
        logging.INFO if is_change or content != "progressive" else logging.DEBUG,
        "%s: %s%s: %s, %.5g frames/s",
        clip.name,
        f"from {first.time:.2f} s " if is_change else "",
        content,
        _ACTIONS[cadence.scan_type],
        _get_output_rate(clip, mode, cadence),
    )


def _track_cadence(
    frames: Iterable[av.VideoFrame], cadence: Cadence, *, is_live: bool
) -> Iterator[tuple[Cadence, av.VideoFrame]]:
    """Pair each frame with its cadence, which holds until the window that starts at a frame shows another one."""
    analyzer, window = FieldAnalyzer(), deque[Observation](maxlen=WINDOW_LENGTH)
    pending = deque[tuple[av.VideoFrame, Observation]]()
    for frame in chain(frames, [None]):
        lookahead = 0
        if frame is not None:
            window.append(analyzer.observe(frame))
            pending.append((frame, window[-1]))
            if not is_live or cadence != PROGRESSIVE or frame.interlaced_frame:
                lookahead = WINDOW_LENGTH - 1
        while len(pending) > lookahead:
            head, observation = pending.popleft()
            if _contradicts(observation, cadence) and (detected := classify_window(window)):
                cadence = detected if _is_change(cadence, detected) else cadence
            yield cadence, head


def _is_change(cadence: Cadence, detected: Cadence) -> bool:
    """Deinterlacing also suits field-shifted video, and only interlaced video changes its field order."""
    if cadence.scan_type == "interlaced" and detected.scan_type in ("interlaced", "field-shifted"):
        return None not in (cadence.field_order, detected.field_order) and cadence.field_order != detected.field_order
    return detected.scan_type != cadence.scan_type


def _contradicts(observation: Observation, cadence: Cadence) -> bool:
    """Whether the cadence may change at this frame. This puts a change at the first frame that needs it."""
    if observation.has_pulldown_flag or observation.repeated_field:
        return True
    if cadence.scan_type in ("progressive", "soft-telecined"):
        return observation.is_combed or (cadence != PROGRESSIVE and observation.is_moving)
    if cadence.scan_type == "interlaced":
        return observation.is_progressive or observation.field_order not in (None, cadence.field_order)
    return observation.is_moving


def _filter_run(
    frames: Iterator[av.VideoFrame], cadence: Cadence, mode: str, frame_rate: Fraction, time_base: Fraction
) -> Iterator[av.VideoFrame]:
    if cadence.scan_type in ("progressive", "soft-telecined"):
        for is_flagged, group in groupby(frames, lambda frame: frame.interlaced_frame):
            unflagged = run_graph("setfield=prog", group, frame_rate) if is_flagged else group  # noqa: B031
            yield from unflagged if cadence == PROGRESSIVE else _remove_pulldown_timing(unflagged)
        return
    if cadence.scan_type == "interlaced":
        output_mode, order = "send_frame" if mode == "frame" else "send_field", cadence.field_order or "auto"
        outputs = run_graph(f"bwdif=mode={output_mode}:parity={order}:deint=all", frames, frame_rate)
        yield from (_set_time_base(frame, time_base) for frame in outputs)
        return
    for _, group in groupby(frames, get_frame_layout):
        matched = match_fields(group, cadence.field_order or "tff")
        yield from _decimate(matched, frame_rate, time_base) if cadence.scan_type == "telecined" else matched


def _decimate(frames: Iterator[av.VideoFrame], frame_rate: Fraction, time_base: Fraction) -> Iterator[av.VideoFrame]:
    """Spread the four frames of each cycle over the times of its five. `decimate` would lose the sync at a gap."""
    spans, consumed = deque[tuple[int, int]](), 0

    def record_times() -> Iterator[av.VideoFrame]:
        for frame in frames:
            spans.append((frame.pts or 0, frame.duration))
            yield frame

    for index, frame in enumerate(run_graph("decimate", record_times(), frame_rate)):
        position = index / _FILM_RATIO
        while consumed < int(position) and len(spans) > 1:
            spans.popleft()
            consumed += 1
        pts, duration = spans[0]
        frame.time_base = time_base
        frame.pts, frame.duration = pts + round((position - consumed) * duration), round(duration / _FILM_RATIO)
        yield frame


def _remove_pulldown_timing(frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
    """Make frames that last three and two fields in turn last two and a half each."""
    previous = None
    for frame in frames:
        start, duration, field = frame.pts or 0, frame.duration, Fraction(frame.duration, 2 + frame.repeat_pict)
        if frame.repeat_pict == 1:
            frame.duration = round(2.5 * field)
        elif previous is not None and abs(start - previous - 3 * field) < field / 4:
            frame.pts, frame.duration = previous + round(2.5 * field), round(duration + field / 2)
        previous, frame.repeat_pict = start if frame.repeat_pict == 1 else None, 0
        yield frame


def _set_time_base(frame: av.VideoFrame, time_base: Fraction) -> av.VideoFrame:
    ratio = to_fraction(frame.time_base) / time_base
    pts, duration = round((frame.pts or 0) * ratio), round(frame.duration * ratio)
    frame.time_base, frame.pts, frame.duration = time_base, pts, duration
    return frame
