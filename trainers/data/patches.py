"""Random patches, gathered from packed images by tensor operations that a CUDA graph can replay.

All random numbers come from torch's default generator, which the loop seeds for each step.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sdk.errors import InputError
from trainers.data.cache import PackedArrays
from trainers.data.dataset import DETAIL_STRIDE, DatasetSplits
from trainers.data.degradations import load_degraded_images
from trainers.options import DataOptions, DegradationOptions

FILTER_RADIUS = 2
"""Of the bicubic downsampling filter, in input pixels."""
_MAX_DEVICE_MEMORY_FRACTION = 0.5

type Patches = dict[str, Tensor]
"""N×H×W×C uint8 `ground_truth`, with a margin of `FILTER_RADIUS`, and optionally `structural` and `degraded`;
`use_degraded` says for which patches the last replaces the bicubic input."""


class PatchSampler:
    """Holds the images on `device` if they fit in half of its free memory, and otherwise reads the mapped cache."""

    def __init__(
        self,
        dataset: DatasetSplits,
        options: DataOptions,
        degradation: DegradationOptions,
        patch_size: int,
        device: torch.device,
        indexes: Sequence[int] | None = None,
        masks: PackedArrays | None = None,
    ) -> None:
        """`indexes` select the training images, and `masks` has a structure mask for each of them."""
        indexes = dataset.select_indexes(None) if indexes is None else indexes
        self.scale, self.patch_size, self.shift = dataset.scale, patch_size, options.shift
        sources = {"ground_truth": dataset.images.select(indexes)} | ({"structural": masks} if masks else {})
        is_synthetic = np.array([dataset.is_synthetic(index) for index in indexes])
        probabilities = np.where(is_synthetic, degradation.synthetic_probability, degradation.probability)
        self.version_count = 1
        if dataset.low_resolution:
            sources["degraded"], probabilities = dataset.low_resolution.select(indexes), np.ones(len(indexes))
        elif probabilities.any():
            sources["degraded"] = load_degraded_images(dataset, degradation).select(indexes)
            self.version_count = degradation.versions

        buffers = {id(source.buffer): source.buffer for source in sources.values()}
        byte_count = sum(buffer.nbytes for buffer in buffers.values())
        if device.type == "cuda" and byte_count > _MAX_DEVICE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]:
            device = torch.device("cpu")
        self.device = device
        with warnings.catch_warnings(action="ignore"):  # The mapping is read-only, and nothing writes to it.
            tensors = {key: torch.from_numpy(buffer).to(device) for key, buffer in buffers.items()}
        self.buffers = {name: tensors[id(source.buffer)] for name, source in sources.items()}
        self.offsets = {name: torch.tensor(source.offsets, device=device) for name, source in sources.items()}
        self.degraded_probabilities = torch.tensor(probabilities, dtype=torch.float32, device=device)

        sizes = np.array([image.shape[:2] for image in sources["ground_truth"].arrays])
        maps = [dataset.detail_maps[index] for index in indexes]
        weights = _compute_block_weights(maps, sizes.min(axis=1) >= patch_size * self.scale, is_synthetic, options)
        if not weights.any():
            raise InputError(
                f"No training image is large enough for patch={patch_size} at scale {self.scale}, which needs "
                f"{patch_size * self.scale} pixels a side. Use larger images, or a smaller `patch`."
            )
        self.sizes = torch.tensor(sizes, device=device)
        self.cumulative_weights = torch.tensor(weights.cumsum() / weights.cumsum()[-1], device=device)
        self.first_blocks = torch.tensor(np.cumsum([0, *(blocks.size for blocks in maps[:-1])]), device=device)

    def sample_patches(self, count: int) -> Patches:
        """Return `count` random patches, each under a random flip and transposition, on `self.device`."""
        scale, device, size = self.scale, self.device, self.patch_size * self.scale
        uniform = torch.rand(count, dtype=torch.float64, device=device)
        block = torch.searchsorted(self.cumulative_weights, uniform, right=True)
        index = torch.searchsorted(self.first_blocks, block, right=True) - 1
        block, sizes = block - self.first_blocks[index], self.sizes[index]
        column_count = (sizes[:, 1] + DETAIL_STRIDE - 1) // DETAIL_STRIDE
        center = torch.stack([block // column_count, block % column_count], dim=1) * DETAIL_STRIDE
        center = center + torch.randint(DETAIL_STRIDE, (count, 2), device=device)
        # A patch that crosses the border moves inside, so the borders are sampled about as often as the rest.
        offset = (center - size // 2).clamp(min=0).minimum(sizes - size)
        use_degraded = torch.rand(count, device=device) < self.degraded_probabilities[index]
        aligned = offset // scale * scale
        offset = torch.where(use_degraded[:, None], aligned, offset) if self.shift else aligned
        transforms = torch.rand(count, 3, device=device) < 0.5

        def gather(name: str, start: Tensor | int, shape: Tensor, corner: Tensor, length: int, channels: int) -> Tensor:
            rows, columns = _compute_pixel_index(shape, corner, length, transforms)
            rows = channels * rows + (self.offsets[name][index] + start)[:, None]
            return self.buffers[name].unfold(0, channels, 1)[rows[:, :, None] + (channels * columns)[:, None]]

        margin = FILTER_RADIUS * scale
        patches = {"ground_truth": gather("ground_truth", 0, sizes, offset - margin, size + 2 * margin, 3)}
        if "structural" in self.buffers:
            patches["structural"] = gather("structural", 0, sizes, offset, size, 1)
        if "degraded" in self.buffers:
            version = torch.randint(self.version_count, (count,), device=device)
            start = version * (3 * sizes[:, 0] * sizes[:, 1] // scale**2)
            patches["degraded"] = gather("degraded", start, sizes // scale, offset // scale, self.patch_size, 3)
            patches["use_degraded"] = use_degraded.view(-1, 1, 1, 1)
        return patches


def _compute_block_weights(
    maps: Sequence[np.ndarray], is_usable: np.ndarray, is_synthetic: np.ndarray, options: DataOptions
) -> np.ndarray:
    """Return the sampling weight of every block of every image, concatenated."""
    sizes = [blocks.size for blocks in maps]
    weights = np.repeat(is_usable, sizes).astype(np.float64)
    if options.prefer_detail:
        weights *= np.concatenate([blocks.ravel() for blocks in maps])
    synthetic, probability = np.repeat(is_synthetic, sizes), options.synthetic.probability
    if weights[synthetic].any():
        weights[synthetic] *= probability / (1 - probability) * weights[~synthetic].sum() / weights[synthetic].sum()
    return weights


def _compute_pixel_index(shape: Tensor, corner: Tensor, length: int, transforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return two N × `length` terms whose outer sum is the row-major index. Coordinates outside the image reflect."""
    steps = torch.arange(length, device=shape.device)
    coordinates = corner[..., None] + torch.where(transforms[:, :2, None], length - 1 - steps, steps)
    coordinates = torch.where(coordinates < 0, -1 - coordinates, coordinates)
    coordinates = coordinates.minimum(2 * shape[..., None] - 1 - coordinates)
    rows, columns, transpose = coordinates[:, 0] * shape[:, 1:], coordinates[:, 1], transforms[:, 2:]
    return torch.where(transpose, columns, rows), torch.where(transpose, rows, columns)
