"""The record of damaged and missing data in an input."""

import logging
from collections import defaultdict
from dataclasses import dataclass

from sdk.errors import InputError

log = logging.getLogger(__name__)

VIDEO_FRAMES = "damaged or missing video frames"
AUDIO_PACKETS = "damaged audio packets, dropped"
AUDIO_OVERLAP = "audio packets with overlapping timestamps, dropped"
UNREADABLE_DATA = "unreadable parts of the container, skipped"

_MAX_SPAN_GAP_SECONDS = 1.0
_MAX_LISTED_SPANS = 8


@dataclass
class _Span:
    start: float
    end: float
    count: int


class DamageLog:
    """Counts damage by category. Damage outside `start` to `end`, in seconds, is ignored."""

    def __init__(self, name: str, *, strict: bool, start: float, end: float) -> None:
        self._name, self._strict, self._start, self._end = name, strict, start, end
        self._spans: dict[str, list[_Span]] = defaultdict(list)

    def record(self, category: str, seconds: float) -> None:
        """Count one affected frame or packet, or raise `InputError` in strict mode."""
        if not self._start <= seconds < self._end:
            return
        if self._strict:
            raise InputError(
                f"{self._name} is damaged at {seconds:.2f} s ({category.partition(',')[0]}). "
                "Omit strict (--strict) to upscale what can be decoded."
            )
        spans = self._spans[category]
        if spans and spans[-1].start - _MAX_SPAN_GAP_SECONDS <= seconds <= spans[-1].end + _MAX_SPAN_GAP_SECONDS:
            spans[-1] = _Span(min(spans[-1].start, seconds), max(spans[-1].end, seconds), spans[-1].count + 1)
        else:
            spans.append(_Span(seconds, seconds, 1))

    def log_warnings(self, *categories: str) -> None:
        """Log the count and the times of the damage in `categories`, or in all of them."""
        for category in categories or list(self._spans):
            if spans := self._spans.get(category):
                times = [
                    f"{span.start:.2f} s" if span.start == span.end else f"{span.start:.2f} to {span.end:.2f} s"
                    for span in spans[:_MAX_LISTED_SPANS]
                ]
                times += [f"{len(spans) - len(times)} later positions"] if len(spans) > len(times) else []
                count = sum(span.count for span in spans)
                log.warning("warning: %s: %s: %d, at %s", self._name, category, count, ", ".join(times))
