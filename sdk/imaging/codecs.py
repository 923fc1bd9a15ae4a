"""Round trips of uint8 RGB images through lossy codecs."""

import io
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
from PIL import Image


def apply_jpeg(image: np.ndarray, quality: int, *, subsample_chroma: bool = True) -> np.ndarray:
    """Return `image` after JPEG compression, in 4:2:0 or, without `subsample_chroma`, in 4:4:4."""
    return _apply_pillow_codec(image, "JPEG", quality=quality, subsampling=2 if subsample_chroma else 0)


def apply_webp(image: np.ndarray, quality: int) -> np.ndarray:
    """Return `image` after lossy WebP compression."""
    return _apply_pillow_codec(image, "WEBP", quality=quality, method=1)


def apply_h264(frames: Sequence[np.ndarray], **options: str) -> list[np.ndarray]:
    """Return `frames`, whose dimensions are even, after H.264 in 4:2:0. `options` are x264's, such as `crf` or `qp`."""
    # Without cpu-independent, x264's AVX-512 code is not deterministic.
    return _apply_video_codec(frames, "libx264", "h264", {"x264-params": "cpu-independent=1", **options})


def apply_mpeg4(frames: Sequence[np.ndarray], quantizer: int) -> list[np.ndarray]:
    """Return `frames`, whose dimensions are even, after MPEG-4 Part 2 at a constant `quantizer` from 1 to 31."""
    return _apply_video_codec(frames, "mpeg4", "mpeg4", {"qmin": str(quantizer), "qmax": str(quantizer)})


def _apply_pillow_codec(image: np.ndarray, image_format: str, **options: int) -> np.ndarray:
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, image_format, **options)
    return np.array(Image.open(buffer).convert("RGB"))


def _apply_video_codec(
    images: Sequence[np.ndarray], encoder_name: str, decoder_name: str, options: Mapping[str, str]
) -> list[np.ndarray]:
    import av

    encoder, decoder = av.CodecContext.create(encoder_name, "w"), av.CodecContext.create(decoder_name, "r")
    assert isinstance(encoder, av.VideoCodecContext) and isinstance(decoder, av.VideoCodecContext)
    encoder.height, encoder.width = images[0].shape[:2]
    encoder.pix_fmt, encoder.time_base, encoder.options = "yuv420p", Fraction(1, 25), dict(options)
    encoder.thread_count = decoder.thread_count = 1
    frames = [av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24") for image in images]
    packets = [packet for frame in [*frames, None] for packet in encoder.encode(frame)]
    return [frame.to_ndarray(format="rgb24") for packet in [*packets, None] for frame in decoder.decode(packet)]
