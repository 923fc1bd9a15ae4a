"""Your own PyAV pipeline, with frames that stay in YUV: `python examples/pyav_pipeline.py IN.mp4 OUT.mp4`.

`upscale_video` does this and also carries over audio, subtitles and rotation.
"""

import sys

import av

from sdk import Upscaler

with av.open(sys.argv[1]) as source, av.open(sys.argv[2], "w") as output, Upscaler("fast_x4") as upscaler:
    video = source.streams.video[0]
    stream = output.add_stream("libx264", video.guessed_rate, {"crf": "16", "preset": "veryfast"})
    encoder = stream.cctx
    encoder.time_base = video.time_base
    for frame in upscaler.stream(source.decode(video), reuse=True):
        if not encoder.is_open:
            encoder.width, encoder.height = frame.width, frame.height
            encoder.colorspace, encoder.color_range = frame.colorspace, frame.color_range
        output.mux(stream.encode(frame))
    output.mux(stream.encode(None))
