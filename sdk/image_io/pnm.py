"""PPM and PGM output. Pillow cannot write 16-bit PPM."""

import numpy as np

from sdk.image_io.arrays import convert_dtype, get_max_value, is_gray
from sdk.image_io.formats import ImageFormat
from sdk.image_io.image import DecodedImage


def encode_pnm(image: DecodedImage, image_format: ImageFormat, quality: int | None) -> bytes:
    """Encode a gray image as binary PGM, and an RGB image as binary PPM."""
    frame = image.frames[0]
    frame = frame if frame.dtype == np.uint8 else convert_dtype(frame, np.uint16).astype(">u2")
    height, width = frame.shape[:2]
    return f"P{5 if is_gray(frame) else 6}\n{width} {height}\n{get_max_value(frame.dtype)}\n".encode() + frame.tobytes()
