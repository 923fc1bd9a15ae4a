"""The size of the output, and the model scale that covers it."""

from fractions import Fraction

from sdk.models.catalog import DEFAULT_VIDEO_MODEL, select_default_model
from sdk.video.filters.presentation import is_transposed
from sdk.video.source import VideoSource


def get_output_size(source: VideoSource, model_scale: int) -> tuple[int, int, Fraction]:
    """Return the height, width and pixel aspect as stored. The options `height` and `width` are of the upright frame.

    One of the two gives square pixels. Both give that size, with the pixel aspect that keeps the shape on screen.
    """
    options, first, pixel_aspect = source.spec.options, source.clip.first, source.clip.pixel_aspect
    height, width = options.height, options.width
    if is_transposed(source.display_matrix):
        height, width = width, height
    display_aspect = pixel_aspect * first.width / first.height
    if height and width:
        exact_aspect = display_aspect * height / width
        candidates = (Fraction(1), pixel_aspect)
        is_close = (aspect for aspect in candidates if abs(exact_aspect / aspect - 1) * width < 2)
        return height, width, next(is_close, exact_aspect.limit_denominator(1000))
    if height:
        return height, 2 * max(1, round(height * display_aspect / 2)), Fraction(1)
    if width:
        return 2 * max(1, round(width / display_aspect / 2)), width, Fraction(1)
    scale = Fraction(options.scale or model_scale)
    return max(1, round(scale * first.height)), max(1, round(scale * first.width)), pixel_aspect


def get_required_scale(source: VideoSource) -> Fraction | None:
    """Return the scale that covers the requested size on both axes, or `None` if no size is requested."""
    options, first = source.spec.options, source.clip.first
    if options.scale:
        return Fraction(options.scale)
    if not (options.height or options.width):
        return None
    height, width, _ = get_output_size(source, 1)
    return max(Fraction(height, first.height), Fraction(width - 1, first.width))  # The width is rounded to be even.


def select_video_model(required_scale: Fraction | None) -> str:
    """Return the default model for `get_required_scale`."""
    return DEFAULT_VIDEO_MODEL if required_scale is None else select_default_model("fast", float(required_scale))
