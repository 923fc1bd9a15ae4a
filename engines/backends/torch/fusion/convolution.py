"""Convolutions of up to 64 channels with their bias and activation, as one kernel.

cuDNN's kernels are tiled for wider layers, and cannot apply a PReLU.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from engines.backends.torch.fusion.kernels import KernelCompiler, read_source

CHANNEL_MULTIPLE = 16
_MAX_CHANNELS = 64
"""More would exceed a thread's registers, and the 48 KiB of shared memory that every GPU gives a block."""
_TILE_WIDTH = 16
_WARP_ROWS, _WARP_COUNT = 4, 4


def supports_convolution(filters: np.ndarray, attributes: Mapping[str, Any]) -> bool:
    """Return whether `FusedConvolution` computes an ONNX `Conv` with these filters and attributes."""
    return (
        filters.dtype == np.float16
        and filters.shape[2:] in ((1, 1), (3, 3))
        and max(filters.shape[:2]) <= _MAX_CHANNELS
        and {*attributes.get("strides", ()), *attributes.get("dilations", ()), attributes.get("group", 1)} == {1}
        and len(set(attributes.get("pads", (0,)))) == 1
        and attributes.get("auto_pad", "NOTSET") == "NOTSET"
    )


class FusedConvolution:
    """One layer. Its input and output have their channels zero-padded to a multiple of `CHANNEL_MULTIPLE`.

    Args:
        filters: FP16, output channels × input channels × size × size.
        bias: A scalar, or a value for each output channel.
        slope: Likewise, the factor of negative results: 0 for ReLU, and 1 for no activation.
        padding: The zeros on each side of the input.
    """

    def __init__(
        self,
        compiler: KernelCompiler,
        device: torch.device,
        filters: np.ndarray,
        bias: np.ndarray | float,
        slope: np.ndarray | float,
        padding: int,
    ) -> None:
        output_count, input_count, kernel_size, _ = filters.shape
        output_padding, input_padding = (0, -output_count % CHANNEL_MULTIPLE), (0, -input_count % CHANNEL_MULTIPLE)
        filters = np.pad(filters, [output_padding, input_padding, (0, 0), (0, 0)])
        vectors = (np.pad(np.full(output_count, np.ravel(v), np.float32), output_padding) for v in (bias, slope))
        self._constants = [torch.tensor(array, device=device) for array in (_pack_filters(filters), *vectors)]
        self.input_channel_count, self._output_channel_count = filters.shape[1], filters.shape[0]
        self._size_change = 2 * padding - kernel_size + 1
        self._tile_height, self._thread_count = _WARP_ROWS * _WARP_COUNT, 32 * _WARP_COUNT
        parameters = {
            "INPUT_CHANNELS": self.input_channel_count,
            "OUTPUT_CHANNELS": self._output_channel_count,
            "KERNEL_SIZE": kernel_size,
            "PADDING": padding,
            "WARP_ROWS": _WARP_ROWS,
            "WARP_COUNT": _WARP_COUNT,
            "MIN_RESIDENT_BLOCKS": _get_min_resident_blocks(self._output_channel_count),
        }
        definitions = "".join(f"constexpr int {name} = {value};\n" for name, value in parameters.items())
        self._kernel = compiler.compile_kernel(definitions + read_source("convolution.cu"))

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        """Convolve a 1×C×H×W FP16 tensor. The result is channels-last."""
        image = image.contiguous(memory_format=torch.channels_last)
        height, width = (size + self._size_change for size in image.shape[2:])
        output = image.new_empty((1, height, width, self._output_channel_count))
        block_count = -(-height // self._tile_height) * -(-width // _TILE_WIDTH)
        self._kernel(block_count, self._thread_count, [image, *self._constants, output, *image.shape[2:]])
        return output.permute(0, 3, 1, 2)


def _get_min_resident_blocks(output_channel_count: int) -> int:
    """Return the blocks that fit a multiprocessor's 65,536 registers, with 72 for each thread besides its sums."""
    return 65536 // (32 * _WARP_COUNT * (_WARP_ROWS * output_channel_count // 2 + 72))


def _pack_filters(filters: np.ndarray) -> np.ndarray:
    """Order `filters` as the B fragments of `mma.m16n8k16`, so that each lane reads two fragments in one load.

    The two fragments interleave their output channels in pairs, which gives a lane four adjacent channels to store.
    """
    output_count, input_count, kernel_size, _ = filters.shape
    # Output channel: group, lane quad, fragment, column. Input channel: group, register, lane in quad, element.
    split = filters.reshape(output_count // 16, 4, 2, 2, input_count // 16, 2, 4, 2, kernel_size, kernel_size)
    return np.ascontiguousarray(np.einsum("oqfcirleyx->xiyoqclfre", split))
