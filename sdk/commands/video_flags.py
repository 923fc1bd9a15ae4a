"""The flags of `sr-upscale` that apply only to video."""

from typing import Annotated

from typer import Option

Codec = Annotated[
    str | None, Option("--codec", help="h264, hevc, av1, vp9, prores, or an FFmpeg encoder such as hevc_nvenc.")
]
Crf = Annotated[float | None, Option("--crf", help="Video quality; lower is better.  [default: 14]")]
EncoderOption = Annotated[
    list[str] | None, Option("--encoder-option", metavar="KEY=VALUE", help="An FFmpeg encoder option. Repeatable.")
]
PixelFormat = Annotated[str | None, Option("--pixel-format", help="The output video's pixel format, such as yuv444p.")]
Reuse = Annotated[bool, Option("--reuse/--no-reuse", help="Copy the tiles that did not change between video frames.")]
Start = Annotated[
    str | None, Option("--start", metavar="TIME", help="Where to start in the video, in seconds or as [HH:]MM:SS.")
]
Duration = Annotated[str | None, Option("--duration", metavar="TIME", help="The length of video to upscale.")]
Deinterlace = Annotated[
    str,
    Option(
        "--deinterlace",
        metavar="MODE",
        help="auto (by the content), off, field (one frame a field), frame, or ivtc (undo 3:2 pulldown).",
    ),
]
Filters = Annotated[str | None, Option("--vf", metavar="GRAPH", help="An FFmpeg filter graph to run before upscaling.")]
FrameRate = Annotated[
    str | None,
    Option("--frame-rate", metavar="RATE", help="Of an input image sequence, such as 30000/1001.  [default: 25]"),
]
Strict = Annotated[bool, Option("--strict", help="Stop at damaged video or audio data instead of logging it.")]
