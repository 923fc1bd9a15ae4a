"""`Upscaler` with reference images."""

import json

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from sdk import InputError, InputTypeError, NotFoundError, OptionError, Upscaler
from sdk.commands import evaluate, upscale
from sdk.imaging.metrics import compute_psnr
from sdk.imaging.resize import resize_bicubic
from sdk.reference.homography import transform_points
from tests.support.images import make_scene, warp_scene
from tests.support.models import compute_max_abs_error


@pytest.fixture
def measure_gain(dhn_upscaler, low_resolution, ground_truth):
    """Returns the PSNR of a result, minus that of the result without references."""
    return lambda result: (
        compute_psnr(result, ground_truth, 4) - compute_psnr(dhn_upscaler.run(low_resolution), ground_truth, 4)
    )


@pytest.mark.parametrize("warp_options", [{}, {"degrees": 135}, {"zoom": 3}, {"zoom": 0.7}, {"gain": 0.3}, {"bend": 4}])
def test_run_gains_from_reference_of_any_size_rotation_and_exposure(
    dhn_upscaler, low_resolution, ground_truth, measure_gain, warp_options
):
    assert measure_gain(dhn_upscaler.run(low_resolution, references=[warp_scene(ground_truth, **warp_options)])) > 2.5


@pytest.mark.slow
def test_patch_matching_gains_from_reference(low_resolution, ground_truth, measure_gain):
    upscaler = Upscaler("dhn_x4", matching="patches")
    assert measure_gain(upscaler.run(low_resolution, references=[warp_scene(ground_truth)])) > 1.5


@pytest.mark.parametrize("backend", ["openvino", "onnxruntime", "torch"])
@pytest.mark.slow
def test_run_with_references_agrees_across_backends_and_tiles(low_resolution, ground_truth, backend):
    reference = warp_scene(ground_truth)
    untiled = Upscaler("dhn_x4", precision="fp32", tile=0).run(low_resolution, references=reference)
    tiled = Upscaler("dhn_x4", precision="fp32", tile=24, backend=backend).run(low_resolution, references=reference)
    assert compute_max_abs_error(untiled, tiled) <= 1


def test_transfer_detail_leaves_no_seam_between_tiles(dhn_upscaler, low_resolution, ground_truth, monkeypatch):
    untiled = dhn_upscaler.run(low_resolution, references=[warp_scene(ground_truth)])
    monkeypatch.setattr("sdk.reference.transfer.pipeline._MAX_TILE_AREA", 60**2)
    assert compute_psnr(dhn_upscaler.run(low_resolution, references=[warp_scene(ground_truth)]), untiled, 0) > 42


def test_explain_reports_why_references_are_dropped(dhn_upscaler, low_resolution, caplog):
    unusable_references = [make_scene(1), np.zeros((1, 1), np.uint8), low_resolution, resize_bicubic(low_resolution, 4)]
    explanation = dhn_upscaler.explain(low_resolution, references=unusable_references)
    reasons = [report.dropped for report in explanation.references]
    assert ["not match" in reason for reason in reasons] == [True, True, False, False]
    assert all("no more detail" in reason for reason in reasons[2:])
    assert explanation.detail_map is None and "No reference matches" in caplog.text
    assert compute_max_abs_error(explanation.result, dhn_upscaler.run(low_resolution)) <= 1
    expected = dhn_upscaler.run(low_resolution, references=[])
    assert (dhn_upscaler.run(low_resolution, references=unusable_references) == expected).all()


def test_explain_reports_alignment_and_detail_map(dhn_upscaler, low_resolution, ground_truth):
    explanation = dhn_upscaler.explain(
        low_resolution, references=[ground_truth[:, :150], make_scene(1), ground_truth[:, 106:]]
    )
    left, unrelated, right = explanation.references
    assert (left.used, unrelated.used, right.used, set(explanation.stages)) == (True, False, True, {"ihn", "ehn"})
    assert np.abs(transform_points(np.float32([40, 30]), right.homography) - [161.5 - 106, 121.5]).max() < 1.5
    assert (
        compute_max_abs_error(
            left.aligned[20:-20, 20:130], cv2.cvtColor(ground_truth, cv2.COLOR_RGB2GRAY)[20:-20, 20:130]
        )
        < 40
    )
    assert (explanation.detail_map[32, [10, 54]] > 0.5).tolist() == [[True, False, False], [False, False, True]]


def test_run_ignores_changed_region_of_reference(dhn_upscaler, low_resolution, ground_truth):
    changed, region = ground_truth.copy(), np.s_[100:170, 90:160]
    changed[region] = make_scene(2)[region]
    interior = np.s_[112:158, 102:148]
    without_reference, with_reference = (
        dhn_upscaler.run(low_resolution, references=references)[interior]
        for references in (None, [warp_scene(changed)])
    )
    assert (
        compute_psnr(with_reference, ground_truth[interior], 0)
        > compute_psnr(without_reference, ground_truth[interior], 0) - 0.1
    )
    assert compute_psnr(with_reference, without_reference, 0) > 38


@pytest.mark.slow
def test_run_accepts_every_input_and_reference_type(dhn_upscaler, low_resolution, ground_truth, tmp_path, measure_gain):
    reference = warp_scene(ground_truth)
    expected = dhn_upscaler.run(low_resolution, references=[reference])
    Image.fromarray(reference).save(tmp_path / "a.png")
    for references in (
        tmp_path / "a.png",
        tmp_path,
        [str(tmp_path / "a.png")],
        Image.fromarray(reference),
        reference / 255,
    ):
        assert (dhn_upscaler.run(low_resolution, references=references) == expected).all()
    planar_bgr_upscaler = Upscaler("dhn_x4", channel_order="bgr", layout="chw")
    result = planar_bgr_upscaler.run(
        low_resolution.transpose(2, 0, 1)[::-1], references=[reference.transpose(2, 0, 1)[::-1]]
    )
    assert compute_psnr(result[::-1].transpose(1, 2, 0), expected, 0) > 50
    assert (dhn_upscaler.run(np.stack([low_resolution] * 2), references=[reference]) == expected).all()
    assert all((frame == expected).all() for frame in dhn_upscaler.stream([low_resolution] * 2, references=[reference]))
    assert measure_gain(dhn_upscaler.run(low_resolution / 255, references=[reference]) * 255) > 2.5
    assert (
        measure_gain(
            dhn_upscaler.run(np.dstack([low_resolution, low_resolution[..., 0] | 128]), references=[reference])[..., :3]
        )
        > 2.5
    )
    frame = av.VideoFrame.from_ndarray(low_resolution, "rgb24").reformat(format="yuv420p")
    assert measure_gain(dhn_upscaler.run(frame, references=[reference]).to_ndarray(format="rgb24")) > 2.5
    assert dhn_upscaler.run(low_resolution[:1, :3], references=[reference]).shape == (4, 12, 3)


def test_run_accepts_custom_reference_source(dhn_upscaler, low_resolution, ground_truth, measure_gain):
    class Search:
        def find(self, query, count):
            assert (query == low_resolution).all()
            yield from [warp_scene(ground_truth)] * count
            pytest.fail("more than `count` results were consumed")

    assert measure_gain(dhn_upscaler.run(low_resolution, references=Search())) > 2.5


def test_dhn_upsamples_chroma_by_bicubic(dhn_upscaler, sample_image):
    def get_chroma(image):
        return cv2.cvtColor(image, cv2.COLOR_RGB2YCrCb)[8:-8, 8:-8, 1:]

    assert (
        np.abs(
            get_chroma(dhn_upscaler.run(sample_image)).astype(int) - get_chroma(resize_bicubic(sample_image, 4))
        ).mean()
        < 0.5
    )


@pytest.mark.parametrize(
    ("references", "error", "message"),
    [
        (["missing.png"], NotFoundError, "missing.png"),
        ("missing.index", NotFoundError, "sr-index"),
        (3, InputTypeError, "references has type int"),
        ([None], InputTypeError, "NoneType"),
        ([np.full((9, 9), np.nan)], InputError, "NaN"),
        ([np.zeros((9, 9), np.uint8)] * 65, InputError, "ReferenceLibrary"),
    ],
)
def test_run_rejects_invalid_references(dhn_upscaler, low_resolution, references, error, message):
    with pytest.raises(error, match=message):
        dhn_upscaler.run(low_resolution, references=references)


def test_run_rejects_references_for_model_without_ehn(low_resolution, ground_truth):
    with pytest.raises(OptionError, match=r"cannot use references.*dhn_x4"):
        Upscaler().run(low_resolution, references=[ground_truth])


def test_commands_use_references(run_cli, tmp_path, low_resolution, ground_truth, measure_gain):
    (scene_directory := tmp_path / "scenes" / "one").mkdir(parents=True)
    Image.fromarray(warp_scene(ground_truth)).save(scene_directory / "other.png")
    Image.fromarray(low_resolution).save(tmp_path / "input.png")
    assert (
        run_cli(upscale.main, tmp_path / "input.png", "--references", scene_directory, "-o", tmp_path / "a.png")[0] == 0
    )
    assert measure_gain(np.asarray(Image.open(tmp_path / "a.png"))) > 2.5

    Image.fromarray(ground_truth).save(scene_directory / "target.png")
    json_path = tmp_path / "scores.json"
    assert run_cli(evaluate.main, scene_directory.parent, "-m", "dhn_x4", "--no-lpips", "--json", json_path)[0] == 0
    (scores,) = json.loads(json_path.read_text())["pictures"].values()
    assert scores["dhn_x4"]["psnr"] > scores["dhn_x4, no references"]["psnr"] + 2.5
