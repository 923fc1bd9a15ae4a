import errno
import os
import shutil
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from filelock import FileLock
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sdk import ModelError, OptionError
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.models.catalog import list_pretrained_models
from tests.support.images import make_scene
from tests.support.presets import REFINE, SMALL, TWIN, write_small_preset
from trainers import job, preset_loader, retrain, schedule
from trainers.command import main
from trainers.job import train_stage
from trainers.preset_loader import load_options
from trainers.step import StepRunner
from trainers.storage.weights import find_latest_weights, load_weights

PHASES = ["deterministic", "stochastic", "fusion", "rectify"]


@pytest.fixture
def preset(tmp_path):
    return write_small_preset(tmp_path)


def load_state(directory, phase):
    return load_weights(directory / f"{phase}.safetensors").network.state_dict()


def is_state_equal(first, second):
    return all((first[key] == second[key]).all() for key in first)


def interrupt_once(monkeypatch, step):
    """Raise KeyboardInterrupt the first time that `step` starts. Returns the list of all started steps."""
    run_step, started = StepRunner.run_step, []

    def run_or_interrupt(self, number, progress):
        started.append(number)
        if number == step and started.count(step) == 1:
            raise KeyboardInterrupt
        return run_step(self, number, progress)

    monkeypatch.setattr(StepRunner, "run_step", run_or_interrupt)
    return started


def test_train_stage_all_trains_each_phase(trained_run_directory):
    weights = [load_weights(trained_run_directory / f"{phase}.safetensors") for phase in PHASES]
    assert [loaded.header.phase for loaded in weights] == PHASES
    image = torch.rand(1, 3, 8, 8)
    component = weights[1].network(image, weights[0].network(image))
    assert component.min() < 0 < component.max()
    torch.testing.assert_close(component, component[:, :1].expand_as(component), msg="texture has no chroma")
    assert not is_state_equal(weights[2].network.state_dict(), weights[3].network.state_dict())


def test_stochastic_stage_with_twin_needs_no_other_stage(tmp_path, vgg):
    train_stage("stochastic", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=write_small_preset(tmp_path, TWIN))
    stochastic = load_weights(tmp_path / "stochastic.safetensors").network
    assert is_state_equal(stochastic.twin.state_dict(), load_state(tmp_path, "twin"))
    image = torch.rand(1, 3, 8, 8)
    component = stochastic(image)
    torch.testing.assert_close(component, stochastic.gan(image) - stochastic.twin(image))
    assert component.min() < 0 < component.max()


def test_refine_phase_replaces_deterministic_weights_until_retrained(tmp_path, vgg):
    (preset := tmp_path / "refine.toml").write_text("cascade = false\n" + SMALL + REFINE)
    train_stage("all", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset, steps=2)
    assert find_latest_weights(tmp_path, "deterministic").stem == "refine"
    assert not is_state_equal(load_state(tmp_path, "refine"), load_state(tmp_path, "deterministic"))
    train_stage("deterministic", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset, steps=3, restart=True)
    assert find_latest_weights(tmp_path, "deterministic").stem == "deterministic"


def test_logger_writes_losses_scores_and_images(trained_run_directory):
    tags = EventAccumulator(str(trained_run_directory / "tensorboard" / "deterministic")).Reload().Tags()
    assert {"loss/colour", "loss/gradient", "loss/orientation", "validation/psnr"} <= set(tags["scalars"])
    assert tags["images"]


@pytest.mark.parametrize("scale", [2, 3])
@pytest.mark.slow
def test_init_accepts_run_of_another_scale(trained_run_directory, preset, tmp_path, vgg, scale):
    train_stage(
        "all", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset, scale=scale, steps=2, init=str(trained_run_directory)
    )
    assert load_weights(tmp_path / "rectify.safetensors").header.scale == scale
    actual, source = (load_state(path, "deterministic")["body.0.weight"] for path in (tmp_path, trained_run_directory))
    assert 0 < (actual - source).abs().max() < 0.01


@pytest.mark.slow
def test_workers_do_not_change_result(trained_run_directory, tmp_path, vgg):
    (preset := tmp_path / "workers.toml").write_text(SMALL.replace("workers = 0", "workers = 2"))
    train_stage("all", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset)
    assert is_state_equal(load_state(tmp_path, "rectify"), load_state(trained_run_directory, "rectify"))


@pytest.fixture
def scene_directory(tmp_path):
    (directory := tmp_path / "scenes").mkdir()
    for seed in range(3):
        Image.fromarray(make_scene(seed)).save(directory / f"{seed}.png")
    return directory


@pytest.mark.cuda
@pytest.mark.parametrize("preset", ["dtsn", "restore", "dhn", "paper"])
def test_presets_train_on_gpu(tmp_path, scene_directory, vgg, preset):
    torch.cuda.reset_peak_memory_stats()
    train_stage("all", scene_directory, tmp_path, preset=preset, steps=6)
    assert torch.cuda.max_memory_allocated() > 50_000_000
    states = [load_state(tmp_path, path.stem) for path in tmp_path.glob("*.safetensors")]
    assert len(states) >= 2 and all(tensor.isfinite().all() for state in states for tensor in state.values())


@pytest.mark.cuda
@pytest.mark.parametrize("method", ["soap", "adam"])
@pytest.mark.parametrize("is_resident", [True, False])
def test_cuda_graph_with_resume_matches_eager_steps(tmp_path, scene_directory, monkeypatch, method, is_resident):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    if not is_resident:
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    table = SMALL.replace("save_every = 2", "save_every = 8\ngradient_weight = 0\norientation_weight = 0", 1)
    table = table.replace("warmup_steps = 0", f'warmup_steps = 0, method = "{method}"', 1)

    def train(name, cuda_graph):
        (path := tmp_path / f"{name}.toml").write_text(f"cuda_graph = {cuda_graph}\n{table}")
        train_stage("deterministic", scene_directory, tmp_path / name, preset=path, steps=20)
        return load_state(tmp_path / name, "deterministic")

    expected = train("eager", "false")
    interrupt_once(monkeypatch, 11)
    with pytest.raises(KeyboardInterrupt):
        train("graph", "true")
    torch.testing.assert_close(train("graph", "true"), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("phase", ["deterministic", "stochastic"])
def test_interrupted_run_resumes_exactly(trained_run_directory, preset, tmp_path, vgg, monkeypatch, phase):
    if phase == "stochastic":
        shutil.copy(trained_run_directory / "deterministic.safetensors", tmp_path)
    step = 6 if phase == "deterministic" else 4
    started = interrupt_once(monkeypatch, step)
    with pytest.raises(KeyboardInterrupt):
        train_stage(phase, SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset)
    train_stage(phase, SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset)
    assert (started.count(step - 2), started.count(step - 1)) == (1, 2)
    assert is_state_equal(load_state(tmp_path, phase), load_state(trained_run_directory, phase))


def test_run_resumes_exactly_after_builtin_preset_changes(trained_run_directory, preset, tmp_path, monkeypatch):
    interrupt_once(monkeypatch, 4)
    with pytest.raises(KeyboardInterrupt):
        train_stage("deterministic", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset)
    changed = preset_loader.PRESETS["compact"].read_text().replace("rate = 0.001", "rate = 0.004")
    (tmp_path / "compact.toml").write_text(changed)
    monkeypatch.setitem(preset_loader.PRESETS, "compact", tmp_path / "compact.toml")
    train_stage("deterministic", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset)
    assert is_state_equal(load_state(tmp_path, "deterministic"), load_state(trained_run_directory, "deterministic"))


@pytest.fixture
def fake_clock(monkeypatch):
    """Each reading takes one second."""
    clock = SimpleNamespace(monotonic=count().__next__)
    for module in (job, schedule, retrain):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_minutes_sets_step_count_and_resumes(preset, tmp_path, monkeypatch, fake_clock):
    started = interrupt_once(monkeypatch, 12)
    with pytest.raises(KeyboardInterrupt):
        train_stage("deterministic", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset, minutes=0.5)
    with pytest.raises(OptionError, match="Pass --minutes"):
        train_stage("deterministic", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset)
    for _ in range(2):  # The second call finds the schedule complete.
        train_stage("deterministic", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=preset, minutes=0.25)
    assert started[12] == 11 and 20 <= started[-1] <= 25
    assert load_weights(tmp_path / "deterministic.safetensors").header.steps == started[-1]


def test_retrain_splits_budget_by_importance(tmp_path, monkeypatch, fake_clock):
    calls = []

    def spend_minutes(stage, data, directory, *, minutes, init, **options):
        calls.append((init, minutes))
        for _ in range(int(60 * minutes)):
            fake_clock.monotonic()

    monkeypatch.setattr(job, "train_stage", spend_minutes)
    retrain.retrain_models(SAMPLE_IMAGE_DIRECTORY, 30, tmp_path)
    assert sorted(name for name, _ in calls) == list_pretrained_models() and calls[0][0].endswith("_x4")
    assert 29 < sum(minutes for _, minutes in calls) <= 30 and calls[0][1] > 7


@pytest.mark.slow
def test_retrain_continues_from_shipped_weights(tmp_path, scene_directory):
    retrain.retrain_models(scene_directory, 0.02, tmp_path, ["fast_x2"])
    header = load_weights(tmp_path / "fast_x2" / "deterministic.safetensors").header
    assert header.scale == 2 and header.steps >= 10 and "init" in header.sources


def test_preview_writes_sheet_without_training(run_cli, preset, tmp_path):
    status, _ = run_cli(main, "--data", SAMPLE_IMAGE_DIRECTORY, "--preset", preset, "-o", tmp_path, "--preview")
    with Image.open(tmp_path / "preview.png") as sheet:
        assert status == 0 and sheet.width > 4 * 2 * 64
    assert not list(tmp_path.rglob("*.safetensors"))


def build_command(preset, directory, *launcher, stage="deterministic", steps=6):
    options = [
        "--stage",
        stage,
        "--data",
        SAMPLE_IMAGE_DIRECTORY,
        "--preset",
        preset,
        "-o",
        directory,
        "--steps",
        steps,
    ]
    return [sys.executable, *launcher, "-m", "trainers.command", *map(str, options)]


@pytest.mark.slow
def test_killed_process_resumes_exactly(preset, tmp_path):
    complete, killed = (build_command(preset, tmp_path / name, steps=150) for name in ("complete", "killed"))
    subprocess.run(complete, check=True)
    with subprocess.Popen(killed) as process:
        while not (tmp_path / "killed" / "deterministic.safetensors").exists() and process.poll() is None:
            time.sleep(0.01)
        process.kill()
    assert load_weights(tmp_path / "killed" / "deterministic.safetensors").header.steps < 150
    subprocess.run(killed, check=True)
    assert is_state_equal(*(load_state(tmp_path / name, "deterministic") for name in ("complete", "killed")))


@pytest.mark.slow
def test_torchrun_averages_gradients_of_two_processes(trained_run_directory, preset, tmp_path, vgg):
    torchrun = "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    command = build_command(preset, tmp_path, *torchrun, "--local-addr=127.0.0.1", stage="all")
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert process.stderr.count("rectify, step 6") == 1
    assert not is_state_equal(load_state(tmp_path, "deterministic"), load_state(trained_run_directory, "deterministic"))


@pytest.mark.slow
def test_paper_preset_trains_each_phase(tmp_path, vgg):
    path, phases = tmp_path / "paper.toml", ["twin", *PHASES]
    path.write_text('extends = "paper"\n' + "".join(f"[{phase}]\nbatch = 2\npatch = 16\n" for phase in phases))
    train_stage("all", SAMPLE_IMAGE_DIRECTORY, tmp_path, preset=path, steps=2)
    kinds = [load_weights(tmp_path / f"{phase}.safetensors").header.network.kind for phase in phases]
    assert kinds == ["srgan", "rdn", "srgan", "branches", "branches"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--stage", "sharpen"], "no stage 'sharpen'"),
        (["--stage", "refine"], "has no refine stage"),
        (["--stage", "fusion", "-o", "new"], "sr-train --stage deterministic"),
        (["--stage", "stochastic", "-o", "new"], "sr-train --stage deterministic"),
        (["--stage", "fusion", "--scale", 2], "--scale 4"),
        (["--steps", 9], "different deterministic.steps"),
        (["--steps", 9, "--minutes", 1], "without --steps"),
        (["--minutes", 0], "positive --minutes"),
        (["--data", "empty"], "empty contains no images"),
        (["--preset", "huge"], "no preset 'huge'"),
        (["--init", "dtsn_x4"], "Use a preset with that network"),
        (["--init", "missing.pth"], "'missing.pth' does not exist"),
    ],
)
def test_command_reports_invalid_option_and_keeps_run(
    run_cli, trained_run_directory, preset, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    shutil.copytree(trained_run_directory, "run")
    status, output = run_cli(main, "--data", SAMPLE_IMAGE_DIRECTORY, "--preset", preset, "-o", "run", *arguments)
    assert status == 1 and message in output
    assert is_state_equal(
        load_state(tmp_path / "run", "deterministic"), load_state(trained_run_directory, "deterministic")
    )


def test_command_rejects_second_run_on_same_output(run_cli, preset, tmp_path):
    with FileLock(tmp_path / ".lock"):
        status, output = run_cli(main, "--data", SAMPLE_IMAGE_DIRECTORY, "--preset", preset, "-o", tmp_path)
    assert status == 1 and "Another sr-train" in output


def test_command_reports_full_disk_and_keeps_checkpoint(run_cli, preset, tmp_path, monkeypatch):
    fsync = os.fsync

    def fail_after_first_save(descriptor):
        if (tmp_path / "deterministic.safetensors").exists():
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fail_after_first_save)
    status, output = run_cli(main, "--data", SAMPLE_IMAGE_DIRECTORY, "--preset", preset, "-o", tmp_path)
    assert status == 1 and "No space left" in output and str(tmp_path) in output and "Traceback" not in output
    assert load_weights(tmp_path / "deterministic.safetensors").header.steps == 2
    assert not list(Path(tmp_path).rglob("*.partial"))


def test_load_weights_names_corrupt_file(trained_run_directory, tmp_path):
    (path := tmp_path / "fusion.safetensors").write_bytes(
        (trained_run_directory / "fusion.safetensors").read_bytes()[:-9]
    )
    with pytest.raises(ModelError, match=r"fusion\.safetensors is corrupt"):
        load_weights(path)


def test_phase_degradation_takes_precedence_over_data():
    options = load_options("compact", {"data": {"faults": {"jpeg": 0.5}}, "ihn": {"faults": {"jpeg": 1}}})
    phases = options.deterministic, options.ihn, options.stochastic
    assert [options.resolve_degradation(phase).probability for phase in phases] == [0.5, 1, 0.25]
