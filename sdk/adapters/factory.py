"""Selects the adapter for an input. Imports Pillow and PyAV only if the caller has."""

import sys
from typing import Any

from engines.interfaces import AsyncBackend
from sdk.adapters.array import ArrayAdapter
from sdk.adapters.base import ImageAdapter


def create_adapter(
    img: Any, *, bgr: bool = False, planar: bool = False, backend: AsyncBackend | None = None
) -> ImageAdapter:
    """Return the adapter for `img`. `bgr` and `planar` describe arrays; `backend` allocates their results."""
    pillow, video = sys.modules.get("PIL.Image"), sys.modules.get("av")
    if pillow and isinstance(img, pillow.Image):
        from sdk.adapters.pillow import PillowAdapter

        return PillowAdapter.from_image(img)
    if video and isinstance(img, video.VideoFrame):
        if img.format.name == "cuda":
            from sdk.adapters.pyav_cuda import CudaFrameAdapter

            return CudaFrameAdapter.from_cuda_frame(img, backend)
        from sdk.adapters.pyav import VideoFrameAdapter

        return VideoFrameAdapter.from_frame(img)
    return ArrayAdapter.from_array(img, bgr, planar, backend)
