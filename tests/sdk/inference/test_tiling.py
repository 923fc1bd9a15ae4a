import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from sdk import Upscaler
from sdk.inference.tiling import split_axis, split_into_tiles
from sdk.models.manifest import SizeConstraints
from tests.support.models import compute_max_abs_error


@given(st.integers(1, 600), st.integers(1, 100), st.integers(0, 20), st.sampled_from([1, 2, 16]), st.integers(1, 40))
def test_split_axis_covers_length_once_with_halo(length, core, halo, multiple, smallest):
    window = multiple * (core + 2 * -(-halo // multiple))
    spans = split_axis(length, window, halo, multiple, smallest)
    assert [pixel for span in spans for pixel in span.valid_range] == list(range(length))
    (side,) = {len(span.input_range) for span in spans}
    assert side % multiple == 0 and smallest <= side <= max(window, smallest + multiple - 1)
    for span in spans:
        assert span.valid_range and span.input_range.start % multiple == span.valid_range.start % multiple == 0
        assert span.input_range.start <= max(span.valid_range.start - halo, 0)
        assert span.input_range.stop >= min(span.valid_range.stop + halo, length)


@given(st.integers(1, 3000), st.integers(1, 3000), st.integers(5000, 300_000))
def test_split_into_tiles_covers_image_within_area_limit(height, width, area):
    tiles = split_into_tiles((height, width), SizeConstraints(), 10, area, 2048)
    assert sum(len(t.spans["height"].valid_range) * len(t.spans["width"].valid_range) for t in tiles) == height * width
    assert max(t.spans["height"].valid_range.stop for t in tiles) == height
    assert all(t.sizes["height"] * t.sizes["width"] <= area and max(t.sizes.values()) <= 2048 for t in tiles)


@settings(max_examples=25)
@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 4), st.integers(3, 20))
def test_run_tiled_matches_untiled_for_any_shape(tiny_model_path, height, width, channels, tile):
    img = np.random.default_rng(tile).integers(256, size=(height, width, channels), dtype=np.uint8)
    img[::3, :, -1] = img[:, 5:15, -1] = 0
    tiled, whole = (
        Upscaler(tiny_model_path, backend="onnxruntime", device="cpu", tile=side).run(img) for side in (tile, 0)
    )
    assert tiled.shape == (2 * height, 2 * width, channels)
    assert compute_max_abs_error(tiled, whole) <= 1
