"""Alpha handling, as graph fragments."""

import numpy as np

from engines.graph.builder import GraphBuilder
from sdk.imaging.resize import compute_cubic_weights

BLEED_RADIUS = 4
"""The distance, in input pixels, to which visible color is extended under transparent pixels."""


def bleed_color(graph: GraphBuilder, color: str, alpha: str) -> str:
    """Replace the color of transparent pixels with that of visible neighbors, so that it makes no fringe."""
    y, x = np.mgrid[-BLEED_RADIUS : BLEED_RADIUS + 1, -BLEED_RADIUS : BLEED_RADIUS + 1]
    kernel = 4.0 ** -np.hypot(y, x)
    epsilon = 1e-9  # Far from any visible pixel only this term remains, so the color is unchanged.

    def blur_and_add(planes: str, channels: int, addend: str | float) -> str:
        blurred = graph.add_node(
            "Conv", planes, np.tile(kernel, (channels, 1, 1, 1)), group=channels, pads=[BLEED_RADIUS] * 4
        )
        return graph.add_node("Add", blurred, addend)

    total = blur_and_add(graph.add_node("Mul", color, alpha), 3, graph.add_node("Mul", color, epsilon))
    return graph.add_node(
        "Where",
        graph.add_node("Greater", alpha, 0.0),
        color,
        graph.add_node("Div", total, blur_and_add(alpha, 1, epsilon)),
    )


def upsample_nearest(graph: GraphBuilder, planes: str, scale_y: int, scale_x: int | None = None) -> str:
    """Repeat each pixel `scale_y` times vertically and `scale_x` (by default `scale_y`) times horizontally."""
    scales = [1.0, 1.0, float(scale_y), float(scale_x or scale_y)]
    options = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return graph.add_node("Resize", planes, "", scales, **options)


def upsample_alpha(graph: GraphBuilder, alpha: str, scale: int) -> str:
    """Upsample `alpha` bicubically, clamped to its 3×3 neighborhood so that 0 and 1 stay exact.

    A network would treat a soft edge as blur, and sharpen it into steps.
    """

    def max_pool(planes: str) -> str:
        return graph.add_node("MaxPool", planes, kernel_shape=[3, 3], pads=[1] * 4)

    taps = compute_cubic_weights(scale)
    filters = np.einsum("yi,xj->yxij", taps, taps).reshape(scale**2, 1, 5, 5)
    subpixels = graph.add_node("Conv", graph.add_node("Pad", alpha, [0, 0, 2, 2] * 2, mode="edge"), filters)
    local_min = graph.add_node("Neg", max_pool(graph.add_node("Neg", alpha)))
    return graph.add_node(
        "DepthToSpace",
        graph.add_node("Max", graph.add_node("Min", subpixels, max_pool(alpha)), local_min),
        blocksize=scale,
    )
