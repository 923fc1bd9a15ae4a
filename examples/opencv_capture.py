"""An OpenCV capture loop: `python examples/opencv_capture.py IN.mp4 OUT.avi`. A camera's index works as IN too."""

import sys
from collections.abc import Iterator

import cv2
import numpy as np

from sdk import Upscaler

source, output = sys.argv[1:]
capture = cv2.VideoCapture(int(source) if source.isdigit() else source)
if not capture.isOpened():
    sys.exit(f"OpenCV cannot open {source}.")


def read_frames() -> Iterator[np.ndarray]:
    while (result := capture.read())[0]:
        yield result[1]


with Upscaler("fast_x4", channel_order="bgr") as upscaler:
    size = [upscaler.scale * int(capture.get(name)) for name in (cv2.CAP_PROP_FRAME_WIDTH, cv2.CAP_PROP_FRAME_HEIGHT)]
    writer = cv2.VideoWriter(output, cv2.VideoWriter.fourcc(*"MJPG"), capture.get(cv2.CAP_PROP_FPS) or 25, size)
    for frame in upscaler.stream(read_frames()):
        writer.write(frame)
    writer.release()
