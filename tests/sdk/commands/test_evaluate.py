"""`sr-eval` on images."""

import json

import numpy as np
import pytest
from PIL import Image

from sdk import Upscaler
from sdk.commands.evaluate import main
from sdk.imaging import metrics
from sdk.imaging.codecs import apply_jpeg
from sdk.imaging.resize import make_lr_hr_pair, resize_bicubic
from tests.support.models import write_tiny_model

HTML_NAME = '<img src=x onerror="alert(1)">$title.png'


@pytest.fixture
def ground_truth_directory(tmp_path, sample_image):
    (directory := tmp_path / "HR").mkdir()
    Image.fromarray(sample_image).save(directory / "dog.png")
    return directory


@pytest.fixture
def evaluate(run_cli, ground_truth_directory, tmp_path):
    """Runs `sr-eval` on `ground_truth_directory`, and returns its JSON and its output."""

    def run(*arguments):
        status, output = run_cli(main, ground_truth_directory, "--json", tmp_path / "scores.json", *arguments)
        assert status == 0, output
        return json.loads((tmp_path / "scores.json").read_text()), output

    return run


def test_evaluate_writes_table_json_and_report(
    evaluate, ground_truth_directory, tiny_model_path, sample_image, tmp_path, vgg
):
    (ground_truth_directory / "dog.png").rename(ground_truth_directory / HTML_NAME)
    report, output = evaluate("-m", tiny_model_path, "--html", tmp_path / "report.html")
    low_resolution, ground_truth = make_lr_hr_pair(sample_image, 2)
    result = Upscaler(tiny_model_path).run(low_resolution)
    expected = {
        "psnr": metrics.compute_psnr(result, ground_truth, 2),
        "edge_sharpness": metrics.measure_edge_sharpness(result, ground_truth),
        "excess_detail": metrics.measure_excess_detail(result, ground_truth),
    }
    scores = report["pictures"][HTML_NAME]["tiny"]
    assert list(report["mean"]) == ["bicubic", "tiny detail=0", "tiny"]
    assert (report["model"], report["scale"]) == ("tiny", 2)
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert 0 < scores["lpips_half"] != scores["lpips"] > 0
    page = (tmp_path / "report.html").read_text()
    assert "&lt;img src=x" in page and "<img src=x" not in page
    for text in (f"{expected['psnr']:.2f}", "edge sharpness", "excess detail", "half-size LPIPS", "1 image at ×2"):
        assert text in output and text in page


def test_evaluate_compares_models_with_same_name(evaluate, tiny_model_path, tmp_path):
    (tmp_path / "<b>").mkdir()
    other_path = write_tiny_model(tmp_path / "<b>")
    models = "-m", "fast_x2", "-m", tiny_model_path, "-m", other_path, "-m", "fast_x2"
    report, output = evaluate("--no-lpips", "--html", tmp_path / "report.html", *models)
    labels = ["fast_x2", str(tiny_model_path), str(other_path)]
    assert list(report["models"]) == labels and report["model"] == "fast_x2"
    assert [label for label in report["mean"] if "detail=0" not in label] == ["bicubic", *labels]
    assert report["mean"]["fast_x2"] == evaluate("--no-lpips", "-m", "fast_x2")[0]["mean"]["fast_x2"]
    page = (tmp_path / "report.html").read_text()
    assert "fast_x2" in output and page.count("<img") == len(report["mean"]) + 1 and "<b>" not in page


def test_evaluate_compresses_input_and_swaps_channels(evaluate, tiny_model_path, sample_image):
    report, output = evaluate("-m", tiny_model_path, "--no-lpips", "--jpeg", 50, "--swap-colours")
    low_resolution, ground_truth = make_lr_hr_pair(sample_image, 2)
    result = Upscaler(tiny_model_path, channel_order="bgr").run(apply_jpeg(low_resolution, 50))
    assert report["mean"]["tiny"]["psnr"] == pytest.approx(metrics.compute_psnr(result, ground_truth, 2))
    assert "blocks" in output


def test_evaluate_degrades_each_image_by_seed_and_name(evaluate, ground_truth_directory, tiny_model_path, sample_image):
    def get_psnr(*arguments):
        report, _ = evaluate("-m", tiny_model_path, "--detail", 0, "--no-lpips", *arguments)
        return {name: scores["bicubic"]["psnr"] for name, scores in report["pictures"].items()}

    degraded = get_psnr("--degrade", "photo")["dog.png"]
    assert get_psnr()["dog.png"] > degraded != get_psnr("--degrade", "photo", "--seed", 1)["dog.png"]
    Image.fromarray(sample_image).save(ground_truth_directory / "copy.png")
    scores = get_psnr("--degrade", "photo")
    assert scores["dog.png"] == degraded != scores["copy.png"]


def test_evaluate_reads_paired_inputs(evaluate, run_cli, tiny_model_path, sample_image, tmp_path):
    (tmp_path / "LR" / "X2").mkdir(parents=True)
    low_resolution = np.ascontiguousarray(sample_image[::2, ::2])
    Image.fromarray(low_resolution).save(tmp_path / "LR" / "X2" / "dogx2.png")
    report, _ = evaluate("-m", tiny_model_path, "--no-lpips", "--low-resolution", tmp_path / "LR")
    expected = metrics.compute_psnr(resize_bicubic(low_resolution, 2), sample_image, 2)
    assert report["pictures"]["dog.png"]["bicubic"]["psnr"] == pytest.approx(expected)

    status, output = run_cli(main, tmp_path, "-m", tiny_model_path, "--no-lpips")
    assert status == 1 and "dogx2.png is a copy of" in output and "--low-resolution" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-m", "fast_x3"], "tiny is ×2, fast_x3 is ×3"),
        (["--degrade", "heavy"], "unknown profile 'heavy'"),
        (["--degrade", "photo", "--low-resolution", "LR"], "Pass only one"),
        (["--low-resolution", "LR"], "LR is not a"),
        (["--references", "HR"], "references"),
        (["--crf", 28], "use --jpeg"),
    ],
)
def test_evaluate_rejects_invalid_options(
    run_cli, ground_truth_directory, tiny_model_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(ground_truth_directory.parent)
    status, output = run_cli(main, "HR", "--no-lpips", "-m", tiny_model_path, *arguments)
    assert status == 1 and message in output


def test_evaluate_rejects_small_image(run_cli, tiny_model_path, tmp_path):
    Image.new("RGB", (40, 31)).save(tmp_path / "small.png")
    status, output = run_cli(main, tmp_path, "--no-lpips", "-m", tiny_model_path)
    assert status == 1 and "small.png is 40×31" in output
