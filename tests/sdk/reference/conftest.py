import pytest

from sdk import Upscaler
from sdk.imaging.resize import make_lr_hr_pair
from tests.support.images import make_scene


@pytest.fixture(scope="session")
def dhn_upscaler():
    return Upscaler("dhn_x4", device="cpu")


@pytest.fixture(scope="session")
def ground_truth():
    return make_scene()


@pytest.fixture(scope="session")
def low_resolution(ground_truth):
    return make_lr_hr_pair(ground_truth, 4)[0]
