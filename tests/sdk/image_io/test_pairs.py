import pytest
from PIL import Image

from sdk import InputError
from sdk.image_io.pairs import match_image_pairs, read_image_pair, validate_ground_truth_paths
from tests.support.images import make_scene


@pytest.fixture
def write_image(tmp_path):
    def write(name, size, seed=0):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_scene(seed)).resize(size).save(path)
        return path

    return write


@pytest.mark.parametrize(
    ("ground_truth", "low_resolution"),
    [
        ("0001.png", "0001.png"),
        ("0001.png", "X4/0001x4.png"),
        ("0001.png", "0001x4m.png"),
        ("0001_s002.png", "X4_sub/0001_s002.png"),
        ("Baby.bmp", "baby_LRBI_x4.PNG"),
        ("img_001_SRF_4_HR.png", "img_001_SRF_4_LR.png"),
        ("clip/00000007.png", "X4/clip/00000007.jpg"),
    ],
)
def test_match_image_pairs_accepts_common_layouts(tmp_path, write_image, ground_truth, low_resolution):
    expected = write_image(f"hr/{ground_truth}", (83, 64)), write_image(f"lr/{low_resolution}", (20, 16))
    write_image("lr/X2/0001x2.png", (41, 32))
    write_image("lr/X4/other_clip/00000007.png", (20, 16))
    assert match_image_pairs(tmp_path / "hr", tmp_path / "lr", 4) == [expected]
    assert [image.shape for image in read_image_pair(*expected, 4)] == [(16, 20, 3), (64, 80, 3)]


@pytest.mark.parametrize(
    ("names", "size", "message"),
    [
        (["b.png"], (20, 16), "no low-resolution image"),
        (["a.png"], (40, 32), "expects 20×16"),
        (["a.png", "ax4.png"], (20, 16), "matches both"),
    ],
)
def test_match_image_pairs_names_mismatch(tmp_path, write_image, names, size, message):
    write_image("hr/a.png", (80, 64))
    for name in names:
        write_image(f"lr/{name}", size)
    with pytest.raises(InputError, match=message):
        match_image_pairs(tmp_path / "hr", tmp_path / "lr", 4)


def test_validate_ground_truth_paths_rejects_only_downscaled_copies(write_image):
    original = write_image("HR/0001.png", (120, 96))
    validate_ground_truth_paths(
        [original, write_image("other/0001.png", (60, 48), 1), write_image("copy/0001.png", (120, 96))]
    )
    with pytest.raises(InputError, match="1/3 of its size"):
        validate_ground_truth_paths([original, write_image("LR/0001x3.png", (40, 32))])
