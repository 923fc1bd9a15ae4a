"""A contact sheet of training pairs."""

import io
from pathlib import Path

import torch
from PIL import Image
from torch.nn import functional as F
from torchvision.utils import make_grid

from engines.utils.files import write_atomically
from trainers.data.batches import BatchBuilder, to_image
from trainers.data.dataset import DatasetSplits
from trainers.data.patches import PatchSampler
from trainers.options import PhaseOptions, TrainingOptions

_PAIR_COUNT = 32
_PAIRS_IN_ROW = 4


def write_preview(dataset: DatasetSplits, options: TrainingOptions, phase: PhaseOptions, path: Path) -> None:
    """Write a PNG in which each input, upsampled by nearest neighbor, is to the left of its target."""
    device = torch.device("cpu")
    sampler = PatchSampler(dataset, options.data, options.resolve_degradation(phase), phase.patch, device)
    builder = BatchBuilder(options.scale, phase.patch, False, phase.target_sharpening, device)
    batch = builder.build_batch(sampler.sample_patches(_PAIR_COUNT))
    pairs = torch.cat([F.interpolate(batch.low_resolution, batch.target.shape[2:]), batch.target], dim=3)
    buffer = io.BytesIO()
    Image.fromarray(to_image(make_grid(pairs, _PAIRS_IN_ROW, padding=8, pad_value=1))).save(buffer, "PNG")
    write_atomically(path, buffer.getvalue())
