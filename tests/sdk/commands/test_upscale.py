import logging
import os
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from PIL import Image

import sdk
from engines.utils.files import stage_atomic_write
from sdk import Upscaler
from sdk.batch import runner
from sdk.batch.job import BatchOptions, run_batch
from sdk.batch.journal import JOURNAL_FILENAME
from sdk.commands import upscale
from sdk.config import UpscalerConfig
from sdk.utils.progress import create_progress_bar
from tests.support.image_files import assert_upscaled, open_image, save_image
from tests.support.models import write_tiny_model


@pytest.fixture
def sr_upscale(run_cli, tiny_model_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return partial(run_cli, upscale.main, "-m", tiny_model_path)


@pytest.fixture
def input_directory(tmp_path, sample_image):
    for index, name in enumerate(["a.jpg", "a.png", "b c/été 写真.JPG", "[bold].png", ".hidden/x.png"]):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        save_image(sample_image[index:], path)
    (tmp_path / "in" / "notes.txt").write_text("not an image")
    return tmp_path / "in"


def read_directory(directory):
    paths = (path for path in directory.rglob("*") if path.is_file() and path.name != JOURNAL_FILENAME)
    return {str(path.relative_to(directory)): path.read_bytes() for path in paths}


def test_upscale_writes_single_image_to_named_file(
    sr_upscale, input_directory, tiny_model_path, sample_image, tmp_path
):
    status, printed = sr_upscale(input_directory / "a.png", "-o", "new/large.png", "--tile", 16)
    assert status == 0 and "new/large.png" in printed
    expected = Upscaler(tiny_model_path, tile=16).run(sample_image[1:])
    np.testing.assert_array_equal(open_image(tmp_path / "new/large.png"), expected)
    assert os.listdir("new") == ["large.png"]  # noqa: PTH208


def test_upscale_mirrors_directory_names_and_formats(sr_upscale, input_directory, tmp_path):
    assert sr_upscale(input_directory)[0] == 0
    assert set(read_directory(tmp_path / "upscaled")) == {"a.jpg", "a.png", "b c/été 写真.JPG", "[bold].png"}
    assert open_image(tmp_path / "upscaled/b c/été 写真.JPG").format == "JPEG"


def test_upscale_processes_or_names_every_directory_entry(sr_upscale, sample_image, tmp_path):
    (directory := tmp_path / "in").mkdir()
    for name in ("a.jfif", "b.heic", "c.tga", "d.pcx", "d.png", "e.jpg", ".f.png", "g.tif"):
        save_image(sample_image, directory / name)
    (directory / "e.jpg").rename(directory / "scan 1.2")
    (directory / "g.tif").rename(directory / "camera.nef")
    (directory / "frame.dpx").write_bytes(b"SDPX" + bytes(2000))
    (directory / "loop").symlink_to(directory)
    os.mkfifo(directory / "pipe")
    status, printed = sr_upscale("in")
    assert status == 0 and "6 upscaled, 5 skipped" in printed
    assert all(f"skipped: in/{name} (" in printed for name in ("camera.nef", "frame.dpx", ".f.png", "loop", "pipe"))
    outputs = set(read_directory(tmp_path / "upscaled"))
    assert outputs == {"a.jfif", "b.heic", "c.tga", "d.pcx.png", "d.png", "scan 1.2.png"}
    assert {open_image(tmp_path / "upscaled" / name).size for name in outputs} == {(104, 80)}


def test_upscale_keeps_both_suffixes_on_collision(sr_upscale, input_directory, tmp_path):
    assert sr_upscale(input_directory, "--format", "png")[0] == 0
    assert set(read_directory(tmp_path / "upscaled")) == {"a.jpg.png", "a.png", "b c/été 写真.png", "[bold].png"}


def test_upscale_keeps_directories_of_inputs_with_equal_names(sr_upscale, input_directory, tmp_path):
    shutil.copytree(input_directory, "other")
    assert sr_upscale(input_directory / "a.png", "other/a.png", input_directory / "a.png")[0] == 0
    assert set(read_directory(tmp_path / "upscaled")) == {"in/a.png", "other/a.png"}


def test_upscale_replaces_unrelated_output_only_with_overwrite(sr_upscale, input_directory, tmp_path):
    sr_upscale(input_directory / "a.png")
    shutil.copy(input_directory / "[bold].png", "a.png")
    original = read_directory(tmp_path / "upscaled")
    status, printed = sr_upscale("a.png")
    assert status == 1 and "--overwrite" in printed and read_directory(tmp_path / "upscaled") == original
    assert sr_upscale("a.png", "--overwrite")[0] == 0 and read_directory(tmp_path / "upscaled") != original


def test_upscale_never_replaces_input(sr_upscale, input_directory, tmp_path):
    original = read_directory(input_directory)
    (tmp_path / "link").symlink_to(input_directory)
    for arguments in ([input_directory, "-o", "link"], [input_directory / "a.png", "-o", input_directory / "a.png"]):
        status, printed = sr_upscale(*arguments, "--overwrite")
        assert status == 1 and "would replace the input" in printed
    assert read_directory(input_directory) == original


def test_upscale_rerun_processes_only_missing_or_changed_files(sr_upscale, input_directory, sample_image):
    output_directory = input_directory / "large"
    rerun = partial(sr_upscale, input_directory, "-o", output_directory)
    assert "4 upscaled" in rerun()[1]
    assert "4 already done" in rerun()[1]
    (output_directory / "a.jpg").unlink()
    save_image(~sample_image, input_directory / "a.png")
    with (output_directory / JOURNAL_FILENAME).open("a") as journal:
        journal.write('\n{"output": "trunca')
    assert "2 upscaled, 2 already done" in rerun()[1]
    assert "4 already done" in rerun()[1]
    for option in (["--detail", 0], ["--strip-metadata"], ["--scale", 1.5], ["--height", 60]):
        assert "4 upscaled" in rerun(*option)[1]


def test_upscale_redoes_input_that_changed_during_job(sr_upscale, sample_image, tmp_path, monkeypatch):
    source, upscale_image_file = save_image(sample_image, tmp_path / "a.png"), runner.upscale_image_file

    def upscale_then_replace_input(*arguments):
        output = upscale_image_file(*arguments)
        save_image(~sample_image, source)
        return output

    monkeypatch.setattr(runner, "upscale_image_file", upscale_then_replace_input)
    assert "1 upscaled" in sr_upscale(source)[1]
    assert "1 upscaled" in sr_upscale(source)[1]
    assert "1 already done" in sr_upscale(source)[1]


def test_upscale_names_bad_file_and_continues(sr_upscale, input_directory, tmp_path):
    (input_directory / "text.png").write_text("hello")
    (input_directory / "half.jpg").write_bytes((input_directory / "a.jpg").read_bytes()[:900])
    (input_directory / "missing.png").symlink_to("nowhere")
    status, printed = sr_upscale(input_directory)
    assert status == 1 and "4 upscaled, 3 failed" in printed
    assert "text.png is not an image" in printed and "half.jpg is corrupt or truncated" in printed
    assert len(read_directory(tmp_path / "upscaled")) == 4


def test_upscale_removes_only_stale_partial_files(sr_upscale, input_directory, tmp_path):
    (subdirectory := tmp_path / "upscaled" / "b c").mkdir(parents=True)
    (stale_path := subdirectory / ".0123456789ab.partial").write_bytes(b"left by a kill")
    with stage_atomic_write(subdirectory / "other.png") as live_path:
        live_path.write_bytes(b"being written")
        assert sr_upscale(input_directory)[0] == 0
        assert live_path.exists() and not stale_path.exists()


def test_concurrent_batch_waits_and_keeps_first_output(tiny_model_path, sample_image, tmp_path, monkeypatch, caplog):
    is_first_running, is_second_waiting = threading.Event(), threading.Event()
    upscale_image_file = runner.upscale_image_file

    def upscale_once_second_waits(*arguments):
        is_first_running.set()
        assert is_second_waiting.wait(30)
        return upscale_image_file(*arguments)

    def run(name, pixels):
        (tmp_path / name).mkdir()
        source = save_image(pixels, tmp_path / name / "a.png")
        options = BatchOptions(UpscalerConfig(tiny_model_path), select_model=False)
        return run_batch([str(source)], str(tmp_path / "out"), options, create_progress_bar()).outcome_counts

    monkeypatch.setattr(runner, "upscale_image_file", upscale_once_second_waits)
    monkeypatch.setattr(logging.getLogger("sdk.batch.directory_lock"), "info", lambda *_: is_second_waiting.set())
    with ThreadPoolExecutor() as executor:
        first = executor.submit(run, "first", sample_image)
        assert is_first_running.wait(30)
        assert (run("second", sample_image[:8]), first.result()) == ({"failed": 1}, {"upscaled": 1})
    assert "was not made from this input" in caplog.text
    assert set(read_directory(tmp_path / "out")) == {"a.png"} and open_image(tmp_path / "out/a.png").size == (104, 80)


@pytest.mark.parametrize(
    ("arguments", "expected_size"),
    [
        (["--scale", 1.5], (78, 60)),
        (["--scale", "5/2"], (130, 100)),
        (["--height", 50], (65, 50)),
        (["--width", 26], (26, 20)),
        (["--height", 70, "--width", 60], (60, 70)),
    ],
)
def test_upscale_resizes_upright_image(sr_upscale, tiny_model_path, sample_image, tmp_path, arguments, expected_size):
    exif = Image.Exif()
    exif[274] = 6
    source = save_image(np.rot90(sample_image), tmp_path / "in.png", exif=exif)
    assert sr_upscale(source, "-o", "out.png", *arguments)[0] == 0
    expected = Upscaler(tiny_model_path).run(sample_image, size=expected_size[::-1])
    np.testing.assert_array_equal(open_image(tmp_path / "out.png"), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.png"], "does not exist"),
        (["empty"], "no images or videos in empty"),
        (["in", "-o", "one.png"], "several inputs"),
        (["in", "-m", "nothing"], "'nothing'"),
        (["in", "--precision", "half"], "'half'"),
        (["in", "--format", "psd"], "--format is 'psd'"),
        (["in", "--format", "mp4"], "video format, but the inputs are images"),
        (["in/a.png", "-o", "big.exr"], "'.exr' is not a format that can be written"),
        (["in", "-o", "big.psd"], "'.psd' is not a format that can be written"),
        (["in/a.png", "-o", "big.png", "--format", "jpg"], "contradicts"),
        (["in", "--scale", 0], "--scale is 0"),
        (["in", "--scale", "nan"], "--scale is nan"),
        (["in", "--scale", 2, "--width", 100], "cannot be combined"),
        (["in/a.jpg", "--scale", 1e6], "times that of the input"),
        (["in", "--crf", 20], "--crf applies to video"),
        (["in", "--vf", "hflip"], "--vf applies to video"),
        (["in", "--start", 0], "--start applies to video"),
        (["in", "--scale", "1/0"], "--scale is '1/0'"),
        (["-"], "needs a video file"),
        (["in", "--sharpen"], "No such option"),
        (["in/notes.txt"], "notes.txt is not an image"),
    ],
)
def test_upscale_rejects_mistake_without_output(sr_upscale, input_directory, tmp_path, arguments, message):
    (tmp_path / "empty").mkdir()
    status, printed = sr_upscale(*arguments)
    assert status and message in printed
    assert {path.name for path in tmp_path.iterdir()} == {"in", "empty"}


@pytest.mark.parametrize(("source", "output"), [("in/a.png", "big.exr/"), ("in/a.png", "out.x4"), ("in", "photos.new")])
def test_upscale_accepts_directory_name_with_dot(sr_upscale, input_directory, tmp_path, source, output):
    assert sr_upscale(source, "-o", output)[0] == 0
    assert (tmp_path / output / "a.png").is_file()


def test_upscale_treats_percent_d_in_image_name_as_text(sr_upscale, sample_image, tmp_path):
    source = save_image(sample_image, tmp_path / "50%discount.png")
    assert sr_upscale(source)[0] == sr_upscale(source, "-o", "60%discount.png")[0] == 0
    assert (tmp_path / "upscaled" / source.name).read_bytes() == (tmp_path / "60%discount.png").read_bytes()


def test_upscale_passes_shared_and_video_flags_to_video(sr_upscale, sample_image, tmp_path):
    for index in range(4):
        save_image(sample_image[index : index + 16, :16], tmp_path / f"in_{index}.png")
    timing = "--frame-rate", 2, "--start", 0.5, "--duration", 1
    assert sr_upscale("in_%d.png", "-o", "out/%02d.png", *timing, "--scale", "3/2", "--vf", "crop=8:16")[0] == 0
    assert [open_image(path).size for path in (tmp_path / "out").iterdir()] == [(12, 24)] * 2


def test_upscale_lists_models_with_purpose(run_cli):
    status, printed = run_cli(upscale.main, "--list-models")
    assert status == 0
    assert all(model.name in printed and model.purpose[:40] in printed for model in sdk.list_models())


@pytest.fixture(scope="module")
def stand_in_directory(tmp_path_factory):
    """Tiny models under the names of pretrained ones."""
    directory = tmp_path_factory.mktemp("pretrained")
    for family, kind in (("dtsn", "dtsn"), ("restore", "single")):
        for scale in (2, 4):
            for path in write_tiny_model(tmp_path_factory.mktemp("model"), kind, scale).parent.iterdir():
                path.rename(directory / path.name.replace("tiny", f"{family}_x{scale}"))
    return directory


@pytest.mark.parametrize(
    ("arguments", "lossy_model", "lossless_model", "output_size"),
    [
        ([], "restore_x4", "dtsn_x4", (160, 208)),
        (["--scale", 1.5], "restore_x2", "dtsn_x2", (60, 78)),
        (["--height", 100], "restore_x4", "dtsn_x4", (100, 130)),
        (["--detail", 0.5], "dtsn_x4", "dtsn_x4", (160, 208)),
        (["-m", "dtsn_x2"], "dtsn_x2", "dtsn_x2", (80, 104)),
    ],
)
def test_upscale_selects_model_from_content_and_size(
    run_cli,
    stand_in_directory,
    sample_image,
    tmp_path,
    monkeypatch,
    arguments,
    lossy_model,
    lossless_model,
    output_size,
):
    monkeypatch.setattr("sdk.models.catalog.PRETRAINED_DIRECTORY", stand_in_directory)
    (directory := tmp_path / "in").mkdir()
    models = {
        save_image(sample_image, directory / "a.jpg").rename(directory / "jpeg.png"): lossy_model,
        save_image(sample_image, directory / "lossy.webp"): lossy_model,
        save_image(sample_image, directory / "lossless.webp", lossless=True): lossless_model,
    }
    (directory / "corrupt.jpg").write_text("not an image")
    status, printed = run_cli(upscale.main, directory, "-o", tmp_path / "out", "--format", "png", *arguments)
    assert status == 1 and "3 upscaled, 1 failed" in printed
    assert (f"Using {lossy_model} for 2 images with lossy compression" in printed) == (lossy_model != lossless_model)
    for source, model in models.items():
        upscaler = Upscaler(model, detail=0.5 if "--detail" in arguments else 1)
        expected = upscaler.run(np.asarray(open_image(source)), size=output_size)
        np.testing.assert_array_equal(open_image(tmp_path / "out" / f"{source.stem}.png"), expected)


def test_upscale_default_models_keep_flat_colors_and_alpha(run_cli, tmp_path):
    pixels = np.full((16, 16, 4), (0, 255, 0, 0), np.uint8)
    pixels[:, :8] = 255
    sources = save_image(pixels, tmp_path / "a.png"), save_image(Image.new("RGB", (16, 16), "gray"), tmp_path / "b.jpg")
    assert run_cli(upscale.main, *sources, "-o", tmp_path / "out", "--device", "cpu")[0] == 0
    actual = np.asarray(open_image(tmp_path / "out/a.png"))
    assert (actual[:, :24, 3] == 255).all() and not actual[:, 40:, 3].any()
    assert actual[actual[..., 3] > 0][:, :3].min() > 245  # No green fringe.
    assert_upscaled(open_image(tmp_path / "out/b.jpg"), open_image(sources[1]), scale=4)
