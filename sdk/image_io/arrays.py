"""Conversions of decoded frames: H×W or H×W×C arrays of uint8, uint16, or float32 in [0, 1]."""

import numpy as np
from numpy.typing import DTypeLike

from sdk.errors import InputError

_EXIF_TRANSFORMS = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}
"""For each EXIF orientation: whether to transpose, then the row step and the column step."""
_IDENTITY_TRANSFORM = (False, 1, 1)


def get_channel_count(frame: np.ndarray) -> int:
    """Return the number of channels, including alpha."""
    return 1 if frame.ndim == 2 else frame.shape[2]


def get_max_value(dtype: DTypeLike) -> int:
    """Return the code value of white."""
    return 1 if np.dtype(dtype).kind == "f" else int(np.iinfo(np.dtype(dtype).name).max)


def convert_dtype(frame: np.ndarray, dtype: DTypeLike) -> np.ndarray:
    """Return `frame` rescaled to the range of `dtype`, which is uint8 or uint16."""
    if frame.dtype == dtype:
        return frame
    return rescale_values(frame, get_max_value(frame.dtype), get_max_value(dtype))


def rescale_values(frame: np.ndarray, input_max_value: int, output_max_value: int) -> np.ndarray:
    """Map [0, input_max_value] to [0, output_max_value], rounded, in the smallest unsigned dtype that fits."""
    import cv2  # Imported here, so that upscaling a PIL image does not load OpenCV.

    depth = cv2.CV_8U if output_max_value < 256 else cv2.CV_16U
    rows = np.ascontiguousarray(frame).reshape(len(frame), -1)
    return cv2.addWeighted(rows, output_max_value / input_max_value, rows, 0, 0, dtype=depth).reshape(frame.shape)


def cast_to_uint16(values: np.ndarray) -> np.ndarray:
    """Return signed or 32-bit integers as uint16, without scaling."""
    if values.size and not 0 <= values.min() <= values.max() <= 65535:
        raise InputError(
            f"The image has integer values from {values.min()} to {values.max()}, expected 0 to 65535. "
            "Convert it to uint16, or to floats in [0, 1]."
        )
    return values.astype(np.uint16)


def split_alpha(frame: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the color channels (H×W for gray) and the alpha channel, if any. `frame` must not be CMYK."""
    channel_count = get_channel_count(frame)
    if channel_count % 2:
        return frame, None
    return frame[..., 0] if channel_count == 2 else frame[..., :3], frame[..., -1]


def merge_alpha(color: np.ndarray, alpha: np.ndarray | None) -> np.ndarray:
    """Invert `split_alpha`."""
    return color if alpha is None else np.dstack([color, alpha])


def is_opaque(frame: np.ndarray) -> bool:
    """Return whether every pixel is fully opaque. `frame` must not be CMYK."""
    alpha = split_alpha(frame)[1]
    return alpha is None or bool(alpha.min() >= get_max_value(frame.dtype))


def expand_gray(frame: np.ndarray) -> np.ndarray:
    """Return a gray frame as RGB, and any other frame unchanged."""
    return np.atleast_3d(frame)[..., [0, 0, 0, 1][: get_channel_count(frame) + 2]] if is_gray(frame) else frame


def is_gray(frame: np.ndarray) -> bool:
    """Return whether `frame` has one color channel."""
    return get_channel_count(frame) < 3


def unpremultiply_alpha(frame: np.ndarray) -> np.ndarray:
    """Convert associated alpha to straight alpha."""
    color, alpha = frame[..., :-1], frame[..., -1:]
    straight = np.divide(color, alpha, out=np.zeros(color.shape, np.float32), where=alpha > 0).clip(0, 1)
    return np.dstack([convert_dtype(straight, frame.dtype), alpha])


def is_transposed(orientation: int) -> bool:
    """Return whether the EXIF `orientation` exchanges height and width."""
    return _EXIF_TRANSFORMS.get(orientation, _IDENTITY_TRANSFORM)[0]


def apply_orientation(frame: np.ndarray, orientation: int) -> np.ndarray:
    """Return `frame` as it is displayed under the EXIF `orientation`."""
    transpose, row_step, column_step = _EXIF_TRANSFORMS.get(orientation, _IDENTITY_TRANSFORM)
    return np.ascontiguousarray((frame.swapaxes(0, 1) if transpose else frame)[::row_step, ::column_step])
