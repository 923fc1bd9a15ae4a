"""Graph fragments for networks that take luma only. Chroma bypasses them."""

import numpy as np

from engines.graph.builder import GraphBuilder
from sdk.imaging.resize import compute_cubic_weights

WEIGHTS = np.array([0.299, 0.587, 0.114])
"""BT.601."""
CUBIC_RADIUS = 2
"""In input pixels."""


def to_luma(graph: GraphBuilder, color: str) -> str:
    """Return the luma of the RGB tensor `color`."""
    return graph.add_node("Conv", color, WEIGHTS.reshape(1, 3, 1, 1))


def to_gray_rgb(graph: GraphBuilder, luma: str) -> str:
    """Return `luma` repeated in three channels."""
    return graph.add_node("Gather", luma, [0, 0, 0], axis=1)


def merge_chroma(graph: GraphBuilder, luma: str, input_color: str, scale: int) -> str:
    """Return RGB from the upscaled `luma` and the bicubically upsampled chroma of `input_color`."""
    taps, chroma = compute_cubic_weights(scale), np.eye(3) - WEIGHTS
    filters = np.einsum("yi,xj,oc->yxocij", taps, taps, chroma).reshape(3 * scale**2, 3, *[2 * CUBIC_RADIUS + 1] * 2)
    padded = graph.add_node("Pad", input_color, [0, 0, CUBIC_RADIUS, CUBIC_RADIUS] * 2, mode="edge")
    # The sum is computed at input resolution, where a backend can cancel the network's own shuffle.
    repeat_channels = np.repeat(np.eye(scale**2), 3, axis=0)[..., None, None]
    gray = graph.add_node("Conv", graph.add_node("SpaceToDepth", luma, blocksize=scale), repeat_channels)
    return graph.add_node(
        "DepthToSpace", graph.add_node("Add", graph.add_node("Conv", padded, filters), gray), blocksize=scale
    )
