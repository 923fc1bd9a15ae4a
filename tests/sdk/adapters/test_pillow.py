import numpy as np
from PIL import Image

from sdk.adapters.pillow import PillowAdapter


def test_from_image_keeps_profile_and_metadata_of_rgb():
    image = Image.new("RGB", (4, 4))
    image.info = {"icc_profile": b"profile", "exif": b"exif", "comment": b"text", "progressive": 1}
    assert PillowAdapter.from_image(image).unwrap().info == {
        "icc_profile": b"profile",
        "exif": b"exif",
        "comment": b"text",
    }


def test_from_image_converts_cmyk_and_drops_its_profile(rng):
    image = Image.frombytes("CMYK", (4, 4), rng.bytes(64))
    image.info["icc_profile"] = b"not a CMYK profile"
    actual = PillowAdapter.from_image(image).unwrap()
    assert (actual.mode, actual.info) == ("RGB", {})
    np.testing.assert_allclose(np.asarray(actual, int), image.convert("RGB"), atol=1)
