"""Line segments, circular arcs and elliptic arcs in an image. Each curve is its pixels, as K×2 (x, y)."""

from collections.abc import Iterator

import cv2
import numpy as np

_MIN_LENGTH = 16
"""In pixels. Shorter edges are texture."""
_MIN_ARC_LENGTH = 24
_TOLERANCE = 1.0
"""How far a pixel of an edge may lie from its fitted arc."""


def find_curves(image: np.ndarray) -> list[np.ndarray]:
    """Return the curves of a uint8 RGB `image`."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    last = np.array(gray.shape[::-1]) - 1
    return [np.clip(np.rint(curve), 0, last).astype(np.intp) for curve in (*_find_lines(gray), *_find_arcs(gray))]


def _find_lines(gray: np.ndarray) -> Iterator[np.ndarray]:
    segments = cv2.createLineSegmentDetector().detect(gray)[0]
    for start, end in () if segments is None else segments.reshape(-1, 2, 2):
        if np.hypot(*(end - start)) >= _MIN_LENGTH:
            yield np.linspace(start, end, int(np.abs(end - start).max()) + 2)


def _find_arcs(gray: np.ndarray) -> Iterator[np.ndarray]:
    """Bisect each chain of edge pixels until its pieces fit a conic, or are too short."""
    edges = cv2.Canny(cv2.GaussianBlur(gray, (0, 0), 1.0), 40, 100, L2gradient=True)
    pending = [chain[:, 0] for chain in cv2.findContours(edges, cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]]
    while pending:
        chain = pending.pop()
        if len(chain) < _MIN_ARC_LENGTH:
            continue
        # A contour runs along both sides of an edge, so a piece may double back and be shorter than it seems.
        if max(cv2.boundingRect(chain)[2:]) < _MIN_LENGTH:
            continue
        if _compute_conic_error(chain) <= _TOLERANCE:
            yield chain
        else:
            pending += [chain[: len(chain) // 2], chain[len(chain) // 2 :]]


def _compute_conic_error(chain: np.ndarray) -> float:
    """Return the maximum distance, to first order, from the chain to the ellipse that fits it best (equation 6)."""
    center, axes, degrees = cv2.fitEllipseDirect(chain)
    if not min(axes) > 2 * _TOLERANCE:
        return np.inf
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    radii = np.array(axes) / 2
    unit = (chain - np.array(center)) @ np.array([[cos, -sin], [sin, cos]]) / radii
    slope = 2 * np.hypot(*(unit / radii).T)
    return float(np.max(np.abs((unit**2).sum(axis=1) - 1) / np.maximum(slope, 1e-9)))
