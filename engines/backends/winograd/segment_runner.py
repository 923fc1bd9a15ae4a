"""Runs the segments of a partition in order, and binds the arrays between them."""

from collections.abc import Mapping, Sequence

import numpy as np

from engines.backends.winograd.dataflow import ArrayLayout
from engines.backends.winograd.runtime import BoundArray, CompiledSegment, Rectangle, is_addressable
from engines.backends.winograd.workspace import WorkspacePool
from engines.cpu.base import make_contiguous
from engines.cpu.static_shape_cache import InferenceFactory, InferenceFunction
from engines.errors import translate_errors
from engines.interfaces import OutputView


class SegmentRunner:
    """Owns one inference request for each OpenVINO segment, so it serves one thread at a time."""

    def __init__(self, segments: Sequence[CompiledSegment | InferenceFactory], workspaces: WorkspacePool) -> None:
        self._workspaces = workspaces
        self._segments: list[CompiledSegment | InferenceFunction] = [
            segment if isinstance(segment, CompiledSegment) else segment() for segment in segments
        ]

    def run(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, OutputView]) -> dict[str, np.ndarray]:
        """Return all the arrays by name, except those of `outputs` that the kernels have written in place."""
        arrays = dict(inputs)
        with translate_errors("winograd", "failed to run the model"):
            for segment in self._segments:
                if isinstance(segment, CompiledSegment):
                    arrays |= self._run_kernels(segment, arrays, outputs)
                else:
                    arrays |= segment({name: make_contiguous(array) for name, array in arrays.items()})
        return arrays

    def close(self) -> None:
        """Free the inference requests and the idle workspaces."""
        self._segments.clear()
        self._workspaces.clear()

    def _run_kernels(
        self, segment: CompiledSegment, arrays: Mapping[str, np.ndarray], outputs: Mapping[str, OutputView]
    ) -> Mapping[str, np.ndarray]:
        """Write the requested `outputs` in place where their layout allows it, and return the other results."""
        size = segment.get_grid_size(arrays)
        whole_grid, bound_arrays, results = (0, 0, *size), {}, {}
        for name, layout in segment.inputs.items():
            array = arrays[name]
            bound_arrays[name] = BoundArray(array if is_addressable(array, layout) else array.copy(), whole_grid)
        for name, layout in segment.outputs.items():
            bound = _bind_output(outputs[name], layout) if name in outputs else None
            if not (bound and (bound.rectangle == whole_grid or name in segment.croppable_outputs)):
                results[name] = np.empty(layout.get_shape(*size), layout.dtype)
                bound = BoundArray(results[name], whole_grid)
            bound_arrays[name] = bound
        segment.run(size, bound_arrays, self._workspaces)
        return results


def _bind_output(output: OutputView, layout: ArrayLayout) -> BoundArray | None:
    """Return `output` with the pixels of the grid that it covers, or `None` if the kernels cannot write it in place."""
    array = output.array
    assert isinstance(array, np.ndarray)
    top, left = (output.offset[axis] // layout.block_shape[axis] for axis in layout.axes)
    height, width = (array.shape[axis] // layout.block_shape[axis] for axis in layout.axes)
    offset = tuple(length if axis in layout.axes else 0 for axis, length in enumerate(layout.get_shape(top, left)))
    is_aligned = array.size and output.offset == offset and array.shape == layout.get_shape(height, width)
    rectangle: Rectangle = top, left, top + height, left + width
    return BoundArray(array, rectangle) if is_aligned and is_addressable(array, layout) else None
