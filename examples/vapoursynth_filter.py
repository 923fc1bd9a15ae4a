"""`Upscaler` as a VapourSynth filter: `python examples/vapoursynth_filter.py IN.mp4 OUT.y4m`.

It needs `pip install vapoursynth vapoursynth-bestsource`. To use it in a `.vpy` script, copy `upscale_clip`.
"""

import sys
from pathlib import Path

import numpy as np
import vapoursynth as vs

from sdk import Upscaler


def upscale_clip(clip: vs.VideoNode, upscaler: Upscaler) -> vs.VideoNode:
    """Return an RGBS clip upscaled. `upscaler` has `layout="chw"`, and VapourSynth calls it from several threads."""
    canvas = clip.std.BlankClip(width=upscaler.scale * clip.width, height=upscaler.scale * clip.height)

    def upscale_frame(n: int, f: list[vs.VideoFrame]) -> vs.VideoFrame:
        source, result = f[0], f[1].copy()
        # Video may hold colors outside the RGB cube, and `run` takes [0, 1].
        planes = upscaler.run(np.stack([source[index] for index in range(3)]).clip(0, 1))
        for index, plane in enumerate(planes):
            np.copyto(np.asarray(result[index]), plane)
        result.props.update(source.props)
        return result

    return canvas.std.ModifyFrame([clip, canvas], upscale_frame)


if __name__ == "__main__":
    # The frame's own matrix takes precedence over `matrix_in_s`. Y4M stores no matrix, so this writes BT.709.
    rgb = vs.core.bs.VideoSource(sys.argv[1]).resize.Bicubic(format=vs.RGBS, matrix_in_s="170m")
    with Upscaler("fast_x4", layout="chw") as upscaler, Path(sys.argv[2]).open("wb") as file:
        upscale_clip(rgb, upscaler).resize.Bicubic(format=vs.YUV420P8, matrix_s="709").output(file, y4m=True)
