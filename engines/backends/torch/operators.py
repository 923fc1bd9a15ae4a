"""ONNX operators in PyTorch. Each takes its inputs in order, and its attributes by name, and has its ONNX name.

Parameters such as axes, pads and scales are tensors on the host, so reading them does not synchronize with the GPU.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
from onnx.helper import tensor_dtype_to_np_dtype
from torch import Tensor
from torch.nn import functional as F

HOST_OPERANDS = {"Resize": (1, 2, 3), "Clip": (1, 2), "Pad": (2,)}
"""The indices of the parameters that may be floats. Integer constants always stay on the host."""
_TENSOR_CORE_CHANNELS = 8


def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, pads: Sequence[int] = (0,) * 4,
    strides: Sequence[int] = (1, 1), dilations: Sequence[int] = (1, 1), group: int = 1,
    auto_pad: str = "NOTSET", kernel_shape: object = None,
) -> Tensor:  # fmt: skip
    _require(auto_pad in ("NOTSET", "VALID") and list(pads[:2]) == list(pads[2:]), "asymmetric padding")
    x = x.contiguous(memory_format=torch.channels_last)
    # `conv2d` takes TF32, which has the precision of FP16, from a global switch that is the application's to set.
    return torch._convolution(
        x, weight, bias, strides, pads[:2], dilations, False, (0, 0), group, False, False, True, False
    )


def conv_relu(x: Tensor, weight: Tensor, bias: Tensor | None = None, **attributes: Any) -> Tensor:
    """In FP16 on a GPU, cuDNN applies the bias and the ReLU in one kernel, which saves two passes over the result."""
    pads = attributes.get("pads", (0,) * 4)
    is_standard = (
        attributes.get("auto_pad", "NOTSET") == "NOTSET" and pads[:2] == pads[2:] and attributes.get("group", 1) == 1
    )
    if not (is_standard and x.is_cuda and x.dtype == torch.float16 and x.shape[1] % _TENSOR_CORE_CHANNELS == 0):
        return conv(x, weight, bias, **attributes).relu_()
    strides, dilations = (attributes.get(name, (1, 1)) for name in ("strides", "dilations"))
    x = x.contiguous(memory_format=torch.channels_last)
    return torch.cudnn_convolution_relu(x, weight, bias, strides, pads[:2], dilations, 1)


def depth_to_space(x: Tensor, *, blocksize: int, mode: str = "DCR") -> Tensor:
    if mode == "CRD":
        return F.pixel_shuffle(x, blocksize)
    batch, _, height, width = x.shape
    pixels = x.unflatten(1, (blocksize, blocksize, -1)).permute(0, 4, 1, 5, 2, 3)
    return pixels.reshape(batch, height * blocksize, width * blocksize, -1).permute(0, 3, 1, 2)


def space_to_depth(x: Tensor, *, blocksize: int) -> Tensor:
    blocks = x.unflatten(3, (-1, blocksize)).unflatten(2, (-1, blocksize))
    return blocks.permute(0, 2, 4, 3, 5, 1).flatten(3).permute(0, 3, 1, 2)


def pad(x: Tensor, pads: Tensor, value: Tensor | None = None, *, mode: str = "constant") -> Tensor:
    amounts = pads.view(2, -1).T.flip(0).flatten().tolist()
    if mode == "constant":
        return F.pad(x, amounts, value=0 if value is None else value.item())
    _require(not any(amounts[4:]), "padding of channels")
    return F.pad(x, amounts[:4], mode={"edge": "replicate", "wrap": "circular"}.get(mode, mode))


def resize(
    x: Tensor, _: object = None, scales: Tensor | None = None, sizes: Tensor | None = None, **attributes: Any
) -> Tensor:
    mode, coordinate_mode = (
        attributes.get("mode", "nearest"),
        attributes.get("coordinate_transformation_mode", "half_pixel"),
    )
    arguments: dict[str, Any] = {"size": sizes.tolist()[2:]} if sizes is not None else {}
    if sizes is None and scales is not None:
        arguments["scale_factor"] = scales.tolist()[2:]
    if mode == "nearest":
        _require(
            (coordinate_mode, attributes.get("nearest_mode")) == ("asymmetric", "floor"),
            f"nearest Resize with {attributes}",
        )
        return F.interpolate(x, **arguments)
    is_standard = attributes.get("cubic_coeff_a", -0.75) == -0.75 and not attributes.get("antialias")
    _require(
        is_standard and coordinate_mode in ("half_pixel", "pytorch_half_pixel", "align_corners"),
        f"Resize with {attributes}",
    )
    return F.interpolate(x, mode=f"bi{mode}", align_corners=coordinate_mode == "align_corners", **arguments)


def gather(x: Tensor, indices: Tensor, *, axis: int = 0) -> Tensor:
    if indices.ndim > 1:
        _require(indices.device == x.device, "a constant Gather index of several dimensions")
        return x.index_select(axis, indices.flatten()).unflatten(axis, indices.shape)
    if not indices.ndim:
        return x.select(axis, int(indices))
    return torch.stack([x.select(axis, index) for index in indices.tolist()], axis)


def slice_(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    parts = [slice(None)] * x.ndim
    for i in range(len(starts)):
        parts[i if axes is None else int(axes[i])] = slice(
            int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i])
        )
    return x[tuple(parts)]


def make_reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(x: Tensor, axes: Tensor | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Tensor:
        if axes is None and noop_with_empty_axes:
            return x
        return function(x, list(range(x.ndim)) if axes is None else axes.tolist(), bool(keepdims))

    return apply


def reshape(x: Tensor, shape: Tensor, *, allowzero: int = 0) -> Tensor:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape.tolist())])


def prelu(x: Tensor, slope: Tensor) -> Tensor:
    is_per_channel = x.ndim == 4 and slope.shape[-3:] == (slope.numel(), 1, 1)
    return F.prelu(x, slope.flatten()) if is_per_channel else torch.where(x < 0, slope * x, x)


def multiply_matrices(a: Tensor, b: Tensor) -> Tensor:
    """`MatMul`. An application may let FP32 products use TF32, which has the precision of FP16; FP64 avoids that."""
    uses_tf32 = a.is_cuda and a.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return (a.double() @ b.double()).float() if uses_tf32 else a @ b


def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    return x.clamp(None if low is None else low.item(), None if high is None else high.item())


def to_torch_dtype(onnx_dtype: int) -> torch.dtype:
    """Return the torch dtype of an ONNX element type."""
    return getattr(torch, tensor_dtype_to_np_dtype(onnx_dtype).name)


def _require(condition: bool, feature: str) -> None:
    if not condition:
        raise NotImplementedError(f"{feature} is not supported")


OPERATORS: dict[str, Callable[..., Tensor]] = {
    "Abs": torch.abs,
    "Add": torch.add,
    "AveragePool": lambda x, *, kernel_shape, pads=(0, 0), strides=1, count_include_pad=0, ceil_mode=0, auto_pad=None: (
        F.avg_pool2d(x, kernel_shape, strides, pads[:2], bool(ceil_mode), bool(count_include_pad))
    ),
    "Cast": lambda x, *, to, saturate=1: x.to(to_torch_dtype(to)),
    "Clip": clip,
    "Concat": lambda *parts, axis: torch.cat(parts, axis),
    "Conv": conv,
    "ConvLeakyRelu": lambda *operands, alpha=0.01, **attributes: F.leaky_relu_(conv(*operands, **attributes), alpha),
    "ConvPRelu": lambda x, weight, bias, slope, **attributes: prelu(conv(x, weight, bias, **attributes), slope),
    "ConvRelu": conv_relu,
    "DepthToSpace": depth_to_space,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
    "Floor": torch.floor,
    "Gather": gather,
    "Greater": torch.gt,
    "Identity": lambda x: x,
    "LeakyRelu": lambda x, *, alpha=0.01: F.leaky_relu(x, alpha),
    "Log": torch.log,
    "MatMul": multiply_matrices,
    "Max": lambda *parts: reduce(torch.maximum, parts),
    "MaxPool": lambda x, *, kernel_shape, pads=(0, 0), strides=1: F.max_pool2d(x, kernel_shape, strides, pads[:2]),
    "Min": lambda *parts: reduce(torch.minimum, parts),
    "Mul": torch.mul,
    "Neg": torch.neg,
    "PRelu": prelu,
    "Pad": pad,
    "QuantizeLinear": lambda x, scale, zero: (x / scale).round().add(int(zero)).clamp(0, 255).to(zero.dtype),
    "ReduceMean": make_reduction(torch.mean),
    "ReduceSum": make_reduction(torch.sum),
    "Relu": torch.relu,
    "Reshape": reshape,
    "Resize": resize,
    "Round": torch.round,
    "Shape": lambda x, *, start=0, end=None: torch.tensor(x.shape[start:end], dtype=torch.int64),
    "Sigmoid": torch.sigmoid,
    "Slice": slice_,
    "SpaceToDepth": space_to_depth,
    "Squeeze": lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.tolist()),
    "Sub": torch.sub,
    "Sum": lambda *parts: reduce(torch.add, parts),
    "Tanh": torch.tanh,
    "Transpose": lambda x, *, perm: x.permute(perm),
    "Unsqueeze": lambda x, axes: reduce(torch.unsqueeze, sorted(axes.tolist()), x),
    "Where": torch.where,
}
