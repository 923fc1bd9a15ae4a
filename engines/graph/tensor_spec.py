"""The names, dtypes and symbolic shapes of a graph's inputs and outputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper

DimValues = Mapping[str, int]
"""A value for each name that a `SymbolicDim` refers to."""


@dataclass(frozen=True)
class SymbolicDim:
    """A dimension that is proportional to a named size. In a graph it is written `height`, `4*height` or `height/2`."""

    name: str
    factor: Fraction = Fraction(1)

    @classmethod
    def parse(cls, text: str) -> "SymbolicDim":
        """Return the dimension that a `dim_param` describes."""
        match = re.fullmatch(r"(?:(\d+)\*)?(.*?)(?:/(\d+))?", text, re.DOTALL)
        assert match
        return cls(match[2], Fraction(int(match[1] or 1), int(match[3] or 1)))

    def scale_by(self, factor: int | Fraction) -> "SymbolicDim":
        """Return this dimension multiplied by `factor`."""
        return SymbolicDim(self.name, self.factor * factor)

    def evaluate(self, size: int) -> int:
        """Return the length, rounded up, when the named size is `size`."""
        return -(-size * self.factor.numerator // self.factor.denominator)

    def __str__(self) -> str:
        numerator, denominator = self.factor.as_integer_ratio()
        return (f"{numerator}*" if numerator > 1 else "") + self.name + (f"/{denominator}" if denominator > 1 else "")


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a graph."""

    name: str
    dtype: np.dtype
    dims: tuple[int | SymbolicDim, ...]

    @classmethod
    def read(cls, value: onnx.ValueInfoProto) -> "TensorSpec":
        """Return the spec that `value` declares."""
        tensor = value.type.tensor_type
        dims = tuple(
            dim.dim_value if dim.dim_value > 0 else SymbolicDim.parse(dim.dim_param) for dim in tensor.shape.dim
        )
        return cls(value.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), dims)

    def shape(self, sizes: DimValues) -> tuple[int, ...]:
        """Return the shape at `sizes`."""
        return tuple(dim.evaluate(sizes[dim.name]) if isinstance(dim, SymbolicDim) else dim for dim in self.dims)

    def value_info(self) -> onnx.ValueInfoProto:
        """Return the ONNX declaration."""
        dims = [str(dim) if isinstance(dim, SymbolicDim) else dim for dim in self.dims]
        return helper.make_tensor_value_info(self.name, to_onnx_dtype(self.dtype), dims)


def to_onnx_dtype(dtype: DTypeLike) -> int:
    """Return ONNX's code for `dtype`."""
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
