"""A synthetic scene, and other views of it."""

import cv2
import numpy as np

from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.image_io.reader import read_rgb


def make_scene(seed=0, side=256):
    """Return a photo overlaid with small letters, whose shapes downsampling loses."""
    rng = np.random.default_rng(seed)
    paths = rng.permutation(sorted(SAMPLE_IMAGE_DIRECTORY.glob("*.png")))
    image = cv2.resize(read_rgb(paths[0]), (side, side), interpolation=cv2.INTER_CUBIC) // 3 + 80
    for _ in range(side**2 // 220):
        position, color = rng.integers(side, size=2).tolist(), (int(rng.integers(256)),) * 3
        cv2.putText(image, chr(rng.integers(65, 91)), position, cv2.FONT_HERSHEY_SIMPLEX, rng.uniform(0.3, 1.1), color)
    return cv2.GaussianBlur(image, (0, 0), 0.6)


def warp_scene(image, degrees=10, zoom=1.1, gain=0.8, bend=0):
    """Return a rotated, magnified and darker view. `bend` adds that many pixels of non-planar parallax."""
    side = len(image)
    y, x = np.indices((side, side), np.float32)
    image = cv2.remap(image, x + bend * np.sin(y / 25), y + bend * np.cos(x / 30), cv2.INTER_LANCZOS4)
    matrix = cv2.getRotationMatrix2D((side / 2, side / 2), degrees, zoom)
    matrix[:, 2] += (1.3 * zoom - 1) * side / 2
    rotated = cv2.warpAffine(image, matrix, (round(1.3 * zoom * side),) * 2, flags=cv2.INTER_LANCZOS4)
    return (rotated * gain).round().astype(np.uint8)
