"""The chart of quality against speed."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter


class Point(NamedTuple):
    """One model on one runtime."""

    name: str
    speed: float
    psnr: float
    is_sdk: bool


def draw_chart(points: Sequence[Point], test_set_name: str, path: Path) -> None:
    """Write a scatter plot of `points` to `path`."""
    figure = Figure((8, 4.8), dpi=110, layout="constrained")
    axes = figure.subplots()
    for is_sdk, color, label in ((True, "#0b62c4", "on sr-sdk"), (False, "#777777", "peers")):
        group = [point for point in points if point.is_sdk == is_sdk]
        axes.scatter([point.speed for point in group], [point.psnr for point in group], color=color, label=label)
    style = {"rotation": -55, "rotation_mode": "anchor", "textcoords": "offset points", "va": "center", "size": 8}
    for point in points:  # Rotated, because the points of one network lie in a row.
        axes.annotate(point.name.replace("`", ""), (point.speed, point.psnr), (3, -5), **style)
    psnrs = [point.psnr for point in points]
    axes.set_ylim(min(psnrs) - 0.45 * (max(psnrs) - min(psnrs)) - 0.1, max(psnrs) + 0.4)
    axes.set(xscale="log", xlabel="speed on the CPU, fastest peer = 1", ylabel=f"PSNR on {test_set_name} at ×4, dB")
    axes.xaxis.set(major_locator=LogLocator(subs=(1, 2, 5)), major_formatter=FormatStrFormatter("%g"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.margins(x=0.1)
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right")
    figure.savefig(path, metadata={"Software": None})
