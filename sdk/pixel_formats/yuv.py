"""Planar and semi-planar YUV. The conversion to RGB and back is part of the graph, and clips nothing in between."""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from engines.graph.builder import GraphBuilder
from engines.graph.tensor_spec import TensorSpec
from sdk.pixel_formats.alpha import upsample_nearest
from sdk.pixel_formats.base import HEIGHT, WIDTH, add_integer_input, add_integer_output, clip_and_round

_INTERPOLATION_TAPS: dict[tuple[int, bool], list[float]] = {
    (1, False): [0, 1, 0],
    (1, True): [0, 1, 0],
    (2, False): [0.25, 0.5, 0.25],
    (2, True): [0, 0.5, 0.5],
}
"""By subsampling and cositing: the filter that turns repeated samples into linearly interpolated ones."""


@dataclass(frozen=True)
class YuvFormat:
    """The planes `y`, `u` and `v`, each N×1×H×W; or `y` and the interleaved plane `uv`, which is N×H×W×2."""

    bits: int
    subsampling: tuple[int, int]
    """Vertical and horizontal."""
    cosited: tuple[bool, bool]
    """Whether chroma lies on the first luma sample, vertically and horizontally, or else between the two."""
    luma_coefficients: tuple[float, float]
    """The weights of red and blue in luma."""
    full_range: bool
    shift: int = 0
    """The number of unused low bits in a 16-bit word."""
    interleaved_chroma: str | None = None
    """The order of the components in a semi-planar format: `uv` or `vu`."""
    alpha = "none"

    @property
    def multiple(self) -> int:
        """The alignment of a tile's offset and size."""
        return max(self.subsampling)

    def add_unpack_nodes(self, graph: GraphBuilder) -> tuple[str, None]:
        """Add the inputs, and return RGB in [0, 1] and no alpha."""
        luma, *planes = (add_integer_input(graph, self._get_spec("in", plane, 1)) for plane in self._plane_names)
        if self.interleaved_chroma:
            chroma = graph.add_node("Transpose", planes[0], perm=[0, 3, 1, 2])
        else:
            chroma = graph.add_node("Concat", *planes, axis=1)
        if self.multiple > 1:
            chroma = upsample_nearest(graph, chroma, *self.subsampling)
        matrix, offsets = self._get_rgb_to_yuv()
        codes = graph.add_node("Concat", luma, chroma, axis=1)
        centered = graph.add_node("Sub", codes, (offsets * 2**self.shift).reshape(3, 1, 1))
        padded = graph.add_node("Pad", centered, [0, 0, 1, 1] * 2, mode="edge")
        vertical, horizontal = (_INTERPOLATION_TAPS[axis] for axis in zip(self.subsampling, self.cosited, strict=True))
        taps = np.outer(vertical, horizontal)
        kernels = np.stack([np.pad([[1.0]], 1), taps, taps])
        return graph.add_node("Conv", padded, np.linalg.inv(matrix)[..., None, None] * kernels / 2**self.shift), None

    def add_pack_nodes(self, graph: GraphBuilder, color: str, alpha: str | None, name: str, scale: int) -> None:
        """Add the outputs `NAME.PLANE` for the RGB tensor `color`."""
        # Upscaled chroma is smooth, so sampling it where it is sited needs no wider filter.
        axes = zip(self.subsampling, self.cosited, strict=True)
        sampling = np.outer(*(np.eye(step)[0] if is_cosited else np.ones(step) / step for step, is_cosited in axes))
        matrix, offsets = self._get_rgb_to_yuv()
        row_indices = {"y": [0], "u": [1], "v": [2], "uv": [1, 2]}
        for plane in self._plane_names:
            rows, kernel = row_indices[plane], np.ones((1, 1)) if plane == "y" else sampling
            codes = graph.add_node(
                "Conv", color, matrix[rows, :, None, None] * kernel, offsets[rows], strides=kernel.shape
            )
            codes = clip_and_round(graph, codes, 2**self.bits - 1)
            if self.shift:
                codes = graph.add_node("Mul", codes, float(2**self.shift))
            if plane == "uv":
                codes = graph.add_node("Transpose", codes, perm=[0, 2, 3, 1])
            add_integer_output(graph, codes, self._get_spec(name, plane, scale))

    @property
    def _plane_names(self) -> tuple[str, ...]:
        return ("y", "uv") if self.interleaved_chroma else ("y", "u", "v")

    def _get_rgb_to_yuv(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the matrix from RGB in [0, 1] to code values in storage order, and the code values of black."""
        red, blue = self.luma_coefficients
        luma, unit = np.array([red, 1 - red - blue, blue]), 2.0 ** (self.bits - 8)
        rows = np.array([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
        rows = rows[[0, 2, 1]] if self.interleaved_chroma == "vu" else rows
        ranges = np.full(3, 2**self.bits - 1) if self.full_range else unit * np.array([219, 224, 224])
        return ranges[:, None] * rows, unit * np.array([0 if self.full_range else 16, 128, 128])

    def _get_spec(self, name: str, plane: str, scale: int) -> TensorSpec:
        vertical, horizontal = (1, 1) if plane == "y" else self.subsampling
        size = HEIGHT.scale_by(Fraction(scale, vertical)), WIDTH.scale_by(Fraction(scale, horizontal))
        dims = (1, *size, 2) if plane == "uv" else (1, 1, *size)
        return TensorSpec(f"{name}.{plane}", np.dtype(np.uint8 if self.bits == 8 else np.uint16), dims)
