from typing import get_args

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdk import OptionError
from sdk.imaging.degradation_profiles import Codec, DegradationProfile, ResizeFilter, list_profiles, load_profile
from sdk.imaging.degradations import degrade_image
from sdk.imaging.resize import resize_bicubic
from tests.support.images import make_scene

STEPS = [
    *({"compression": {"codecs": {codec: 1}, "frame_count": [3, 3]}} for codec in get_args(Codec) if codec != "none"),
    *({"resize_filters": {name: 1}} for name in get_args(ResizeFilter) if name != "bicubic"),
    *({"blur": {"probability": 1, "anisotropic_probability": p}} for p in (0, 1)),
    *({name: {"probability": 1}} for name in ("noise", "sharpening", "second_pass")),
]


@pytest.mark.parametrize("table", STEPS, ids=str)
def test_degrade_image_changes_input_without_shifting_it(rng, table):
    image = make_scene()
    clean = degrade_image(image, 4, DegradationProfile(), rng)
    assert np.abs(clean.astype(int) - resize_bicubic(image, 0.25))[2:-2, 2:-2].mean() < 0.5
    degraded = degrade_image(image, 4, DegradationProfile.model_validate(table), rng)
    assert not np.array_equal(degraded, clean)
    actual, expected = (cv2.cvtColor(x, cv2.COLOR_RGB2GRAY).astype(float) for x in (degraded, clean))
    # To first order, a shift adds a multiple of the gradient to the error.
    gradients = np.stack(np.gradient(cv2.GaussianBlur(expected, (0, 0), 1))).reshape(2, -1).T
    shift = np.linalg.lstsq(gradients, cv2.GaussianBlur(actual - expected, (0, 0), 1).ravel())[0]
    assert np.abs(shift).max() < 0.1


@given(st.sampled_from(list_profiles()), st.integers(1, 4), st.integers(1, 20), st.integers(1, 20), st.integers(0, 999))
def test_degrade_image_is_seeded_and_accepts_any_size(name, scale, height, width, seed):
    image = np.random.default_rng(seed).integers(256, size=(height * scale, width * scale, 3), dtype=np.uint8)
    first, second = (degrade_image(image, scale, load_profile(name), np.random.default_rng(seed)) for _ in range(2))
    assert first.shape == (height, width, 3) and first.dtype == np.uint8 and np.array_equal(first, second)


def test_load_profile_applies_file_to_builtin_profile(tmp_path):
    (path := tmp_path / "profile.toml").write_text('extends = "photo"\r\nnoise.sigma = [15, 15]\r\n', "utf-8-sig")
    profile = load_profile(str(path))
    assert profile.noise.sigma == (15, 15) and profile.blur == load_profile("photo").blur


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('extends = "heavy"', "unknown profile 'heavy'"),
        ("blur.sigma = [2, 1]", r"blur\.sigma.*minimum, maximum"),
        ("compression.codecs.jpeg = 0", "positive weight"),
        ("compression.codecs.gif = 1", "gif"),
    ],
)
def test_load_profile_names_invalid_key(tmp_path, text, message):
    (path := tmp_path / "profile.toml").write_text(text)
    with pytest.raises(OptionError, match=message):
        load_profile(str(path))
