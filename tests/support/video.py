"""Small videos, written and read back with PyAV."""

from dataclasses import dataclass
from fractions import Fraction

import av
import numpy as np

MILLISECOND = Fraction(1, 1000)
SAMPLE_RATE = 48_000
BARS = np.array([[191, 191, 0], [0, 191, 191], [0, 191, 0], [191, 0, 191], [191, 0, 0], [0, 0, 191]], np.uint8)
CAPTIONS = [(40, 100, "Ça va?"), (240, 120, "Très bien")]
"""The start and duration in milliseconds, and the text."""


def make_indexed_frame(index, height=32, width=48):
    """Return an image that encodes `index` as eight black or white stripes."""
    bits = (index >> (np.arange(width) * 8 // width)) & 1
    return np.broadcast_to((40 + 170 * bits).astype(np.uint8)[None, :, None], (height, width, 3)).copy()


def read_frame_index(frame):
    row = frame.to_ndarray(format="gray")[frame.height // 2]
    return sum(int(row[(2 * bit + 1) * frame.width // 16] > 128) << bit for bit in range(8))


def make_color_bars(height=32, width=96):
    return np.broadcast_to(BARS[np.arange(width) * len(BARS) // width], (height, width, 3)).copy()


def read_bar_colors(frame, **assumed_tags):
    rgb = frame.reformat(format="yuv444p16le").to_ndarray(format="rgb48le", **assumed_tags)[frame.height // 2] / 257
    return rgb[(2 * np.arange(len(BARS)) + 1) * frame.width // (2 * len(BARS))]


def write_clip(
    path, images=12, *, times=None, frame_rate=25, codec="libx264", pixel_format="yuv420p", tags=None, options=None,
    audio=None, audio_start=0.0, subtitles=None, container_options=None, prepare=lambda container, stream: None,
):  # fmt: skip
    """Write `images`, or that many indexed frames. `times` are in milliseconds; `audio` and `subtitles` name codecs."""
    images = [make_indexed_frame(index) for index in range(images)] if isinstance(images, int) else images
    tags, period = tags or {}, 1 / Fraction(frame_rate)
    is_indexed = period != 40 * MILLISECOND or path.suffix in (".avi", ".y4m", ".mpg", ".vob", ".mxf", ".ivf")
    time_base = period if is_indexed or codec.startswith("mpeg") else MILLISECOND
    seconds = [time * MILLISECOND for time in times] if times else [index * period for index in range(len(images))]
    with av.open(path, "w", container_options=container_options) as container:
        stream = container.add_stream(codec, frame_rate, options or ({"crf": "8"} if codec == "libx264" else {}))
        stream.cctx.height, stream.cctx.width = images[0].shape[:2]
        stream.cctx.pix_fmt = pixel_format
        stream.cctx.time_base = stream.time_base = time_base
        for name, value in tags.items():
            setattr(stream.cctx, name, value)
        audio_stream = audio and container.add_stream(audio, SAMPLE_RATE, layout="stereo")
        subtitle_stream = subtitles and container.add_stream(subtitles)
        if subtitle_stream:
            subtitle_stream.metadata["language"] = "fra"
            subtitle_stream.cctx.time_base, subtitle_stream.cctx.subtitle_header = MILLISECOND, _get_subtitle_header()
        prepare(container, stream)
        container.start_encoding()
        packets = []
        for image, time in zip(images, seconds, strict=True):
            frame = av.VideoFrame.from_ndarray(image, "rgb24" if image.shape[2] == 3 else "rgba")
            matrix = {"dst_colorspace": tags.get("colorspace"), "dst_color_range": tags.get("color_range")}
            frame = frame.reformat(format=pixel_format, **matrix)
            frame.time_base, frame.pts, frame.duration = time_base, int(time / time_base), int(period / time_base)
            packets += stream.encode(frame)
        packets += stream.encode(None)
        if audio_stream:
            packets += _encode_tone(audio_stream, audio_start, seconds[-1] - seconds[0] + period)
        for start, duration, text in CAPTIONS if subtitle_stream else ():
            cue = av.subtitles.subtitle.SubtitleSet.create(f"0,0,Default,,0,0,0,,{text}".encode(), 0, duration)
            packets.append(packet := subtitle_stream.cctx.encode_subtitle(cue))
            packet.stream, packet.time_base = subtitle_stream, MILLISECOND
            packet.pts, packet.dts, packet.duration = start, start, duration
        container.mux(sorted(packets, key=lambda packet: float(packet.dts * packet.time_base)))
    return path


def _encode_tone(stream, start, duration):
    """The tone's amplitude is 1000 times the time in seconds plus 1000, so that a part of it tells its position."""
    positions = np.arange(int(SAMPLE_RATE * duration))
    tone = ((1000 + 1000 * positions / SAMPLE_RATE) * np.sin(positions / 10)).astype(np.int16)
    packets = []
    for offset in range(0, len(tone), 1920):
        frame = av.AudioFrame.from_ndarray(np.repeat(tone[offset : offset + 1920], 2)[None], "s16", "stereo")
        frame.sample_rate, frame.time_base = SAMPLE_RATE, Fraction(1, SAMPLE_RATE)
        frame.pts = round(SAMPLE_RATE * start) + offset
        packets += stream.encode(frame)
    return packets + stream.encode(None)


def _get_subtitle_header():
    decoder = av.CodecContext.create("subrip", "r")
    decoder.open()
    return decoder.subtitle_header


def remux_clip(source, output, edit_packets=lambda packets: packets, **container_options):
    """Copy the streams of `source`. `edit_packets` takes and returns the list of all packets."""
    with av.open(source) as container, av.open(output, "w", container_options=container_options) as target:
        streams = [target.add_stream_from_template(stream, opaque=True) for stream in container.streams]
        for packet in edit_packets([packet for packet in container.demux() if packet.size]):
            packet.stream = streams[packet.stream_index]
            target.mux(packet)
    return output


@dataclass
class DecodedClip:
    frames: list
    audio_packets: list
    """The time in milliseconds and the bytes of each packet."""
    audio_frames: list
    captions: list
    codecs: list

    @property
    def times(self):
        return [round(1000 * frame.time, 3) for frame in self.frames]

    @property
    def indices(self):
        return [read_frame_index(frame) for frame in self.frames]

    @property
    def audio_duration(self):
        return sum(frame.samples / frame.sample_rate for frame in self.audio_frames)

    def get_tone_position(self, seconds):
        """Return the time in `write_clip`'s tone that plays at `seconds`."""
        frame = min(self.audio_frames, key=lambda frame: abs(frame.time + frame.samples / 2 / SAMPLE_RATE - seconds))
        samples = frame.to_ndarray()[0].astype(float) * (32768 if "flt" in frame.format.name else 1)
        return np.sqrt(2 * np.mean(samples**2)) / 1000 - 1


def read_clip(path):
    with av.open(path) as container:
        codecs = [stream.cctx.codec.canonical_name for stream in container.streams if stream.cctx]
        clip = DecodedClip([], [], [], [], codecs)
        for packet in container.demux():
            if packet.stream == container.streams.video[0]:
                clip.frames += packet.decode()
            elif packet.size and packet.stream.type == "audio":
                clip.audio_packets.append((float(1000 * packet.pts * packet.time_base), bytes(packet)))
                clip.audio_frames += packet.decode()
            elif packet.size and packet.stream.type == "subtitle":
                start, duration = (round(float(1000 * t * packet.time_base)) for t in (packet.pts, packet.duration))
                clip.captions += [
                    (start, duration, part.dialogue.decode()) for part in packet.decode() if part.dialogue
                ]
    return clip
