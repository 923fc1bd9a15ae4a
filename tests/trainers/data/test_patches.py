import sys

import numpy as np
import pytest
import torch
from PIL import Image

from sdk import InputError
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY
from sdk.imaging.resize import resize_bicubic
from tests.support.images import make_scene
from trainers.data.batches import BatchBuilder, to_image
from trainers.data.cache import load_or_compute_arrays
from trainers.data.dataset import load_dataset
from trainers.data.parallel import map_in_workers
from trainers.data.patches import PatchSampler
from trainers.options import DataOptions, DegradationOptions, DegradationShorthand, TargetSharpeningOptions

CPU = torch.device("cpu")


def sample_batch(dataset, options=None, degradation=None, masks=None, count=24, **sharpening):
    torch.manual_seed(0)
    options = options or DataOptions()
    sampler = PatchSampler(dataset, options, degradation or DegradationOptions(), 16, CPU, masks=masks)
    builder = BatchBuilder(dataset.scale, 16, options.swap_channels, TargetSharpeningOptions(**sharpening), CPU)
    return builder.build_batch(sampler.sample_patches(count))


def compute_input_errors(batch, scale):
    """The mean distance of each input from MATLAB's downsample of its target, away from the patch's border."""
    pairs = zip(batch.low_resolution, batch.target, strict=True)
    errors = [resize_bicubic(to_image(target), 1 / scale).astype(int) - to_image(image) for image, target in pairs]
    return np.abs(errors)[:, 2:-2, 2:-2].mean(axis=(1, 2, 3))


@pytest.fixture
def dataset(tmp_path):
    return load_dataset(SAMPLE_IMAGE_DIRECTORY, DataOptions(), 4, tmp_path)


def test_load_dataset_excludes_validation_images_from_training(dataset):
    assert (len(dataset.images.arrays), len(dataset.validation)) == (7, 1)
    assert not any(np.array_equal(image, dataset.validation[0].ground_truth) for image in dataset.images.arrays)


@pytest.mark.parametrize(("scale", "shift"), [(2, True), (3, True), (4, True), (4, False)])
def test_sampler_aligns_input_target_and_mask(tmp_path, scale, shift):
    dataset = load_dataset(SAMPLE_IMAGE_DIRECTORY, DataOptions(), scale, tmp_path)
    masks = load_or_compute_arrays(tmp_path, "masks", "green", lambda: (x[..., 1] for x in dataset.images.arrays))
    batch = sample_batch(dataset, DataOptions(prefer_detail=True, shift=shift, swap_channels=True), masks=masks)
    assert (batch.structural[:, 0] == batch.target[:, 1]).all()
    assert compute_input_errors(batch, scale).max() < 0.5


def test_sampler_aligns_degraded_versions_with_target(dataset):
    degradation = DegradationOptions(probability=1, profile={"noise": {"probability": 1, "sigma": [1, 1]}})
    errors = compute_input_errors(sample_batch(dataset, DataOptions(shift=True), degradation), 4)
    assert errors.min() > 0.2 and errors.max() < 1.5


def test_sampler_reflects_at_image_border_like_matlab(tmp_path):
    for seed in range(2):
        Image.fromarray(make_scene(seed)[:72, :72]).save(tmp_path / f"{seed}.png")
    dataset = load_dataset(tmp_path, DataOptions(), 4, tmp_path / ".cache")
    sampler = PatchSampler(dataset, DataOptions(), DegradationOptions(), 18, CPU)
    batch = BatchBuilder(4, 18, False, TargetSharpeningOptions(), CPU).build_batch(sampler.sample_patches(64))
    assert len({to_image(target).tobytes() for target in batch.target}) == 8
    for image, target in zip(batch.low_resolution, batch.target, strict=True):
        assert np.abs(resize_bicubic(to_image(target), 0.25).astype(int) - to_image(image)).mean() < 0.3


def test_sampler_uses_paired_inputs(tmp_path):
    for seed in range(3):
        image = make_scene(seed)[:130, :101]
        for name, array in (("hr", image), ("lr", 255 - resize_bicubic(image[:128, :100], 0.25))):
            (tmp_path / name).mkdir(exist_ok=True)
            Image.fromarray(array).save(tmp_path / name / f"{seed}.png")
    batch = sample_batch(load_dataset(tmp_path / "hr", DataOptions(), 4, tmp_path / "cache", 0, tmp_path / "lr"))
    batch.low_resolution.neg_().add_(1)
    assert compute_input_errors(batch, 4).max() < 0.5


def test_sampler_draws_requested_fraction_of_synthetic_patches(tmp_path):
    for seed in range(4):
        Image.new("RGB", (96, 96), (1, 2, seed)).save(tmp_path / f"{seed}.png")
    options = DataOptions(synthetic={"probability": 0.25})
    batch = sample_batch(load_dataset(tmp_path, options, 4, tmp_path / ".cache"), options, count=400)
    assert (batch.target.amax(dim=(1, 2, 3)) > 4 / 255).float().mean() == pytest.approx(0.25, abs=0.06)


def test_sampler_rejects_patch_larger_than_all_images(dataset):
    with pytest.raises(InputError, match="patch=64"):
        PatchSampler(dataset, DataOptions(), DegradationOptions(), 64, CPU)


def test_texture_target_is_deterministic_only_for_severely_degraded_inputs(dataset):
    clean, degraded = (sample_batch(dataset, degradation=DegradationShorthand(jpeg=p).expand()) for p in (0, 1))
    assert not clean.is_degraded.any() and 8 < degraded.is_degraded.sum() < 24
    is_replaced = (degraded.select_texture_target(0 * degraded.target) == 0).flatten(1).all(dim=1)
    assert (is_replaced == degraded.is_degraded.flatten()).all()


def test_degradation_shorthand_keeps_marginal_probabilities():
    options = DegradationShorthand(noise=0.1, jpeg=0.3, h264=0.2).expand()
    codecs = options.profile.compression.codecs
    assert options.probability * options.profile.noise.probability == pytest.approx(0.1)
    assert options.probability * codecs["jpeg"] / sum(codecs.values()) == pytest.approx(0.3)


def test_target_sharpening_without_overshoot_stays_in_local_range(dataset):
    weights = torch.tensor([0.299, 0.587, 0.114]).view(3, 1, 1)
    original, sharpened = ((sample_batch(dataset, amount=a, overshoot=0).target * weights).sum(1) for a in (0, 1))
    assert sharpened.diff().abs().mean() > 1.2 * original.diff().abs().mean()
    assert (sharpened <= torch.nn.functional.max_pool2d(original, 5, 1, 2) + 0.02).all()


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_map_in_workers_shares_memory_and_forwards_errors():
    tensors = [torch.zeros(3), torch.ones(3)]
    assert list(map_in_workers(lambda i: tensors[i].data_ptr(), [0, 1], 2)) == [x.data_ptr() for x in tensors]

    def raise_error(index):
        raise InputError(f"image {index}")

    with pytest.raises(InputError, match=r"^image 0$"):
        list(map_in_workers(raise_error, [0], 1))
