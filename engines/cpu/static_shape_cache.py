"""Recompiles a graph for a repeated input shape, with which OpenVINO eliminates whole passes over the output."""

import threading
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from engines.graph.static_shapes import set_input_shapes

InferenceFunction = Callable[[dict[str, np.ndarray]], Mapping[str, np.ndarray]]
"""Runs a graph. The results are valid until the next call."""
InferenceFactory = Callable[[], InferenceFunction]


class StaticShapeCache:
    """Holds the compiled graph of one shape. The execution contexts of an engine share it."""

    def __init__(self, graph: onnx.ModelProto, compile_graph: Callable[[onnx.ModelProto], InferenceFactory]) -> None:
        self._graph, self._compile_graph = graph, compile_graph
        self._lock = threading.Lock()
        self._entry: tuple[object, InferenceFactory | None] = (None, None)

    def find_factory(
        self, feed: dict[str, np.ndarray], dynamic_function: InferenceFunction, *, may_compile: bool
    ) -> InferenceFactory | None:
        """Return the factory for the shapes of `feed`, if its results equal those of `dynamic_function` exactly.

        Otherwise a result would depend on the sizes of the images before it.
        """
        shapes = {name: array.shape for name, array in feed.items()}
        if may_compile and self._entry[0] != shapes:
            with self._lock:
                if self._entry[0] != shapes:
                    candidate = self._compile_graph(set_input_shapes(self._graph, shapes))
                    actual, expected = candidate()(feed), dynamic_function(feed)
                    is_equal = all(np.array_equal(actual[name], expected[name]) for name in expected)
                    self._entry = shapes, candidate if is_equal else None
        cached_shapes, factory = self._entry
        return factory if cached_shapes == shapes else None
