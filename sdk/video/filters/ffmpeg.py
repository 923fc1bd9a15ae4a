"""Running libavfilter graphs on frames."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from fractions import Fraction
from itertools import chain, groupby

import av
from av.filter import Graph, filters_available
from av.filter.context import FilterContext

from sdk.errors import OptionError
from sdk.video.av_io import to_fraction
from sdk.video.filters.base import Clip
from sdk.video.filters.graph_parser import parse_filter_graph

_Pad = tuple[FilterContext, int]
_DENOISERS = ("atadenoise", "fftdnoiz", "nlmeans")
_ASPECT_UNIT = 10_000
_ASPECT_PROBE = f"trim=end_frame=1,crop=2:2,scale,format=gray,pad=w='max(2,round(sar*{_ASPECT_UNIT}))':h=2"
"""PyAV does not expose the pixel aspect of a filter's output. This branch encodes it in the width of one frame."""


class FilterGraph:
    """A graph with one video input and one video output, configured for frames like `template`."""

    def __init__(
        self,
        description: str,
        template: av.VideoFrame,
        frame_rate: Fraction = Fraction(25),
        pixel_aspect: Fraction = Fraction(1),
        *,
        thread_count: int = 1,
        probes_aspect: bool = False,
    ) -> None:
        self._graph = graph = Graph()
        graph.threads = thread_count
        self._source = graph.add(
            "buffer",
            video_size=f"{template.width}x{template.height}",
            pix_fmt=template.format.name,
            time_base=str(to_fraction(template.time_base)),
            frame_rate=str(frame_rate),
            pixel_aspect=str(pixel_aspect),
            colorspace=str(template.colorspace),
            range=str(int(template.color_range)),
        )
        output = self._add_filters(description, (self._source, 0))
        self._aspect_sink = None
        if probes_aspect:
            splitter = self._add_filters("split", output, output_count=2)[0]
            self._aspect_sink = self._add_sink(self._add_filters(_ASPECT_PROBE, (splitter, 1)))
            output = splitter, 0
        self._sink = self._add_sink(output)
        graph.configure()

    def filter_frames(self, frames: Iterable[av.VideoFrame]) -> Iterator[av.VideoFrame]:
        """Yield the output for `frames`, and flush the graph at their end."""
        for frame in chain(frames, [None]):
            try:
                yield from self.filter_frame(frame)
            except av.EOFError:
                return

    def filter_frame(self, frame: av.VideoFrame | None) -> Iterator[av.VideoFrame]:
        """Push one frame, or `None` to flush, and yield the frames that are ready."""
        self._source.push(frame)
        while True:
            try:
                result = self._sink.pull()
            except av.BlockingIOError:
                return
            assert isinstance(result, av.VideoFrame)
            yield result

    def read_pixel_aspect(self) -> float:
        """Return the pixel aspect of the output. Call it once, after the first output frame, with `probes_aspect`."""
        assert self._aspect_sink
        frame = self._aspect_sink.pull()
        assert isinstance(frame, av.VideoFrame)
        return frame.width / _ASPECT_UNIT

    def _add_sink(self, output: _Pad) -> FilterContext:
        sink = self._graph.add("buffersink")
        output[0].link_to(sink, output[1])
        return sink

    def _add_filters(self, description: str, source: _Pad, output_count: int = 1) -> _Pad:
        """Add the filters of `description`, link their one open input to `source`, and return the first open output."""
        inputs: list[tuple[str | None, _Pad]] = []
        outputs: list[tuple[str | None, _Pad]] = []
        chained: list[_Pad] = []
        for spec in parse_filter_graph(description):
            context = self._add_filter(spec.name, spec.arguments)
            if len(spec.input_labels) > len(context.inputs) or len(spec.output_labels) > len(context.outputs):
                raise OptionError(f"filters (--vf) gives {spec.name} more labels than it has pads in {description!r}.")
            # As in FFmpeg, labels take the first pads, and a comma links the first unlabeled ones.
            for index in range(len(context.inputs)):
                if index < len(spec.input_labels):
                    inputs.append((spec.input_labels[index], (context, index)))
                elif chained:
                    producer, output_index = chained.pop(0)
                    producer.link_to(context, output_index, index)
                else:
                    inputs.append((None, (context, index)))
            outputs += [(None, pad) for pad in chained]
            outputs += [(label, (context, index)) for index, label in enumerate(spec.output_labels)]
            chained = [(context, index) for index in range(len(spec.output_labels), len(context.outputs))]
            if not spec.is_chained:
                outputs, chained = outputs + [(None, pad) for pad in chained], []
        for label, (consumer, input_index) in list(inputs):
            if match := next((output for output in outputs if label and output[0] == label), None):
                match[1][0].link_to(consumer, match[1][1], input_index)
                outputs.remove(match)
                inputs.remove((label, (consumer, input_index)))
        if (len(inputs), len(outputs)) != (1, output_count):
            raise OptionError(
                f"filters (--vf) must have one open input and one open output, "
                f"got {len(inputs)} and {len(outputs)} in {description!r}."
            )
        source[0].link_to(inputs[0][1][0], source[1], inputs[0][1][1])
        return outputs[0][1]

    def _add_filter(self, name: str, arguments: str | None) -> FilterContext:
        if name not in filters_available:
            is_denoiser = name in ("hqdn3d", "owdenoise", "vaguedenoiser")
            suggestions = _DENOISERS if is_denoiser else get_close_matches(name, sorted(filters_available))
            raise OptionError(
                f"filters (--vf) names {name!r}, which PyAV's build of FFmpeg lacks. "
                + (f"Try {', '.join(suggestions)}, or run" if suggestions else "Run")
                + " the filter in an ffmpeg process that pipes into sr-upscale."
            )
        return self._graph.add(name, arguments)


def get_frame_layout(frame: av.VideoFrame) -> tuple[object, ...]:
    """Return the properties for which a graph is configured."""
    return frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range


def run_graph(description: str, frames: Iterable[av.VideoFrame], frame_rate: Fraction) -> Iterator[av.VideoFrame]:
    """Yield `frames` through a graph, which is rebuilt whenever their size or format changes."""
    for _, group in groupby(frames, get_frame_layout):
        first = next(group)
        yield from FilterGraph(description, first, frame_rate).filter_frames(chain([first], group))  # noqa: B031


def apply_user_graph(clip: Clip, description: str) -> Clip:
    """Apply the graph of `filters=`. It may change the size, the pixel aspect and the frame rate."""
    aspects: list[float] = []

    def filter_frames() -> Iterator[av.VideoFrame]:
        last_pts = None
        for _, group in groupby(clip.frames, get_frame_layout):
            first = next(group)
            try:
                graph = FilterGraph(
                    description, first, clip.frame_rate, clip.pixel_aspect, thread_count=0, probes_aspect=not aspects
                )
                for frame in graph.filter_frames(chain([first], group)):
                    aspects.extend([] if aspects else [graph.read_pixel_aspect()])
                    if frame.pts is None or (last_pts is not None and frame.pts <= last_pts):
                        frame.pts = 0 if last_pts is None else last_pts + 1
                    last_pts = frame.pts
                    yield frame
            except av.FFmpegError as error:
                raise OptionError(
                    f"filters (--vf) {description!r} failed on {first.width}×{first.height} {first.format.name} frames "
                    f"({error.strerror}). Check its options with ffmpeg -vf."
                ) from error

    result = clip.replace_frames(filter_frames(), f"filters={description!r}")
    rate, aspect = clip.frame_rate, clip.pixel_aspect
    if result.first.duration:
        rate *= clip.first.duration * clip.time_base / (result.first.duration * result.time_base)
        if result.first.duration == 1 and rate != clip.frame_rate:  # Such as `fps`, whose time base is one frame.
            rate = 1 / result.time_base
    if abs(aspects[0] - aspect) > 1 / _ASPECT_UNIT:
        aspect = Fraction(aspects[0]).limit_denominator(100)
    return Clip(result.name, result.first, result.frames, rate, aspect)
