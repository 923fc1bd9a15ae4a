"""The options of `Upscaler`, as command-line flags."""

from pathlib import Path
from typing import Annotated

from typer import Option

from engines.registry import BACKEND_NAMES

MODEL_HELP = "The name of a pretrained model, or an .onnx, .plan, .pth or .safetensors file."

Model = Annotated[str, Option("--model", "-m", help=MODEL_HELP)]
Backend = Annotated[str, Option(help=f"One of: auto, {', '.join(BACKEND_NAMES)}.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N.  [default: a GPU if one is usable]")]
Precision = Annotated[str, Option(help="One of: auto, fp32, fp16, bf16, int8.")]
Tile = Annotated[int | None, Option(help="Tile size in input pixels; 0 disables tiling.  [default: automatic]")]
Streams = Annotated[int | None, Option(help="Number of tiles or frames in flight.  [default: automatic]")]
Detail = Annotated[float, Option(help="Blend from the deterministic stage (0) to the full cascade (1).")]
Matching = Annotated[str, Option(help="How references are aligned: flow, or patches as in the DHN paper.")]
References = Annotated[
    Path | None, Option(metavar="DIR_OR_INDEX", help="For DHN: other images of the same scenes, or their index.")
]
