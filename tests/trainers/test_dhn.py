"""Training and exporting DHN."""

import numpy as np
import pytest
import torch

from export.job import export_model
from sdk import OptionError, Upscaler
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.imaging.metrics import compute_psnr
from sdk.imaging.resize import make_lr_hr_pair
from tests.support.images import make_scene, warp_scene
from tests.support.presets import write_small_preset
from trainers.data.synthetic_references import synthesize_reference
from trainers.job import train_stage
from trainers.losses.luma import to_luma
from trainers.preset_loader import load_options
from trainers.storage.weights import WEIGHTS_DIRECTORY, load_weights
from trainers.tasks.base import TrainingRun
from trainers.tasks.ihn import IhnTask
from trainers.utils.distributed import init_distributed


def test_ihn_edge_map_matches_sobel(rng):
    plane = rng.random((5, 6))
    edges = (
        load_options("compact")
        .ihn.network.build(2)
        .double()
        .compute_edge_map(torch.tensor(plane)[None, None])[0, :, 2, 3]
    )
    window, smooth = plane[1:4, 2:5], np.array([1, 2, 1]) / 8
    expected = (window[:, 2] - window[:, 0]) @ smooth, (window[2] - window[0]) @ smooth
    np.testing.assert_allclose(edges, np.abs(expected))


def test_ihn_warm_start_matches_deterministic_stage_on_gray(tmp_path):
    with init_distributed() as context:
        task = IhnTask(TrainingRun(tmp_path, load_options("compact"), context))
    task.warm_start(WEIGHTS_DIRECTORY / "dtsn_x4")
    gray = torch.rand(1, 1, 9, 11)
    expected = to_luma(
        load_weights(WEIGHTS_DIRECTORY / "dtsn_x4" / "deterministic.safetensors").network(gray.repeat(1, 3, 1, 1))
    )
    torch.testing.assert_close(task.network(gray), expected, atol=1e-4, rtol=0)


def test_synthesize_reference_ranges_from_aligned_to_unrelated(rng):
    ground_truth, other = (make_scene(seed, 96)[..., 1] / np.float32(255) for seed in (0, 1))
    references = [synthesize_reference(ground_truth, other, rng) for _ in range(60)]
    assert all(reference.dtype == np.float32 and reference.shape == ground_truth.shape for reference in references)
    correlations = [
        np.corrcoef(np.diff(reference).ravel(), np.diff(ground_truth).ravel())[0, 1] for reference in references
    ]
    assert min(correlations) < 0.3 and max(correlations) > 0.85


@pytest.mark.parametrize(
    ("preset", "scale"),
    [
        ("compact", 3),
        ("paper", 2),
    ],
)
@pytest.mark.slow
def test_dhn_run_exports_model_that_accepts_references(tmp_path, preset, scale):
    path, run = write_small_preset(tmp_path), tmp_path / "mine"
    if preset == "paper":
        path.write_text('extends = "paper"\n[ihn]\nbatch = 2\n[ehn]\nbatch = 2\n')
    low_resolution, ground_truth = make_lr_hr_pair(make_scene(), scale)

    def train_and_export(stage):
        train_stage(stage, SAMPLE_IMAGE_DIRECTORY, run, preset=path, scale=scale, steps=2)
        return Upscaler(export_model(str(run), tmp_path / "out", stage=stage, precisions=["fp32"]).path)

    ihn_only = train_and_export("ihn")
    with pytest.raises(OptionError, match="cannot use references"):
        ihn_only.run(low_resolution, references=[ground_truth])
    dhn = train_and_export("ehn")
    assert dhn.info.stages == ("ihn", "ehn") and (dhn.run(low_resolution) == ihn_only.run(low_resolution)).all()
    assert (
        compute_psnr(dhn.run(low_resolution, references=[warp_scene(ground_truth)]), ground_truth, 4)
        > compute_psnr(dhn.run(low_resolution), ground_truth, 4) + 0.5
    )
