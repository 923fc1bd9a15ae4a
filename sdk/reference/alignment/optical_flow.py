"""Dense alignment, to a fraction of an output pixel.

The input has only low frequencies and aliasing. A reference is therefore warped at output resolution and downsampled
as the input was: at the correct flow, the aliasing of the two agrees as well.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

from sdk.imaging.resize import downsample_plane
from sdk.reference.alignment.photometric import blur_plane, compute_contrast_gain, upsample_plane
from sdk.reference.homography import transform_points

_REFINEMENT_COUNT = 3
_MIN_DIS_SIDE_LENGTH = 16
_CODE_VALUE = np.float32(1 / 255)


@dataclass(frozen=True)
class Warp:
    """A mapping from a region of the input into a reference."""

    reference: np.ndarray
    """uint8 luma."""
    coordinates: np.ndarray
    """H×W×2: x and y in the reference, for each input pixel."""
    scale: int

    def apply(self, interpolation: int = cv2.INTER_CUBIC) -> np.ndarray:
        """Return the warped reference at output resolution, in [0, 1]."""
        scale = self.scale
        padded = np.pad(self.coordinates, ((1, 1), (1, 1), (0, 0)), mode="reflect", reflect_type="odd")
        upsampled = upsample_plane(padded, scale)[scale:-scale, scale:-scale]
        return cv2.remap(self.reference, upsampled, None, interpolation, borderMode=cv2.BORDER_REPLICATE) * _CODE_VALUE

    def get_valid_mask(self) -> np.ndarray:
        """Return the mask of the input pixels that map to a point inside the reference."""
        x, y = self.coordinates.transpose(2, 0, 1)
        return (x >= 0) & (y >= 0) & (x <= self.reference.shape[1] - 1) & (y <= self.reference.shape[0] - 1)


def make_pixel_grid(rows: range, columns: range) -> np.ndarray:
    """Return the H×W×2 float32 x and y coordinates of a region."""
    return np.dstack(np.meshgrid(columns, rows)).astype(np.float32)


def estimate_warp(
    luma: np.ndarray, grid: np.ndarray, reference: np.ndarray, homographies: Sequence[np.ndarray], scale: int
) -> Warp:
    """Align `reference` with `luma`, a region of the input whose pixels have the coordinates `grid`.

    The flow starts from the locally best of `homographies`, and is refined by DIS and then by Lucas–Kanade steps.
    """

    def create_warp(flow: np.ndarray) -> Warp:
        return Warp(reference, transform_points(grid + flow, homographies[0]), scale)

    def render_normalized(flow: np.ndarray) -> np.ndarray:
        return _normalize_contrast(downsample_plane(create_warp(flow).apply(), scale))

    inverse = np.linalg.inv(homographies[0])
    candidate_flows = [transform_points(grid, inverse @ homography) - grid for homography in homographies]
    target = _normalize_contrast(luma)
    flow = candidate_flows[0]
    if len(candidate_flows) > 1:
        scores = np.array([blur_plane(target * render_normalized(candidate), 5) for candidate in candidate_flows])
        flow = np.take_along_axis(np.array(candidate_flows), scores.argmax(axis=0)[None, ..., None], axis=0)[0]
    if min(luma.shape) >= _MIN_DIS_SIDE_LENGTH:
        increment = _compute_dis_flow(target, render_normalized(flow))
        coordinates = grid - grid[0, 0] + increment
        flow = increment + cv2.remap(flow, coordinates, None, cv2.INTER_NEAREST, borderMode=cv2.BORDER_REPLICATE)
    for _ in range(_REFINEMENT_COUNT):
        flow = blur_plane(flow, 0.7)
        flow += _compute_lucas_kanade_step(luma, create_warp(flow).apply(), scale)
    return create_warp(flow)


def _normalize_contrast(plane: np.ndarray) -> np.ndarray:
    """Subtract the local mean, and divide by the local standard deviation."""
    highpass = plane - blur_plane(plane, 3)
    return highpass / np.sqrt(blur_plane(highpass * highpass, 4.5) + (4 / 255) ** 2)


def _compute_dis_flow(target: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Dense inverse search (Kroeger et al.), for displacements of many pixels. It runs at twice the resolution."""
    dis = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    dis.setFinestScale(0)
    dis.setPatchSize(8)
    dis.setPatchStride(4)
    dis.setVariationalRefinementIterations(8)
    dis.setVariationalRefinementAlpha(40)
    first, second = (
        np.clip(128 + 50 * upsample_plane(plane, 2, cv2.INTER_CUBIC), 0, 255).astype(np.uint8)
        for plane in (target, reference)
    )
    flow = dis.calc(first, second, None)  # type: ignore[call-overload]
    return cv2.resize(flow, target.shape[::-1], interpolation=cv2.INTER_AREA) / 2


def _compute_lucas_kanade_step(luma: np.ndarray, warped: np.ndarray, scale: int) -> np.ndarray:
    """Pixels are weighted by their inverse squared error, so that a moved object does not bias the flow around it."""
    gradients = (cv2.Sobel(warped, -1, dx, 1 - dx, ksize=1, scale=scale / 2) for dx in (1, 0))
    downsampled = (downsample_plane(plane, scale) for plane in (warped, *gradients))
    target, reference, gx, gy = (plane - blur_plane(plane, 1.2) for plane in (luma, *downsampled))
    gain = compute_contrast_gain(target, reference)
    error, gx, gy = target - gain * reference, gain * gx, gain * gy
    weight = 1 / (blur_plane(error * error, 1) + (2 / 255) ** 2)
    factors = (gx, gx), (gx, gy), (gy, gy), (gx, error), (gy, error)
    xx, xy, yy, xe, ye = (blur_plane(weight * a * b, 3) for a, b in factors)
    xx, yy = xx + 0.3, yy + 0.3
    return np.clip(np.dstack([yy * xe - xy * ye, xx * ye - xy * xe]) / (xx * yy - xy * xy)[..., None], -0.5, 0.5)
