"""TensorRT and TensorRT-RTX on the simulated GPU. A plan is a JSON header and the ONNX graph.

It enforces the real libraries' rules, and records in `module.calls` each public member that is used.
"""

import itertools
import json
from importlib.machinery import ModuleSpec
from types import SimpleNamespace

import numpy as np
import onnx

from engines.graph.static_shapes import set_input_shapes
from engines.graph.tensor_spec import TensorSpec

_SCRATCH_BYTES_PER_ELEMENT = 16
_DTYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "uint8": "UINT8", "int32": "INT32"}


class Member(int):
    """An enum value."""

    def __new__(cls, value, name):
        member = super().__new__(cls, value)
        member.name = name
        return member


def find_parse_error(graph):
    """Return why TensorRT would reject the graph, or handle it badly."""
    model = onnx.shape_inference.infer_shapes(onnx.load_model_from_string(graph))
    constants = {tensor.name for tensor in model.graph.initializer}
    if any(value.type.tensor_type.elem_type == onnx.TensorProto.UINT8 for value in model.graph.value_info):
        return "uint8 is supported for network inputs and outputs only"
    if any(node.op_type == "Cast" and node.input[0] in constants for node in model.graph.node):
        return "weights behind a Cast are not constant"
    return None


def create_tensorrt(gpu, name="tensorrt", version="11.4.0"):
    is_rtx, build_numbers, calls = name == "tensorrt_rtx", itertools.count(), set()

    class Recorded:
        """Records (class, member, argument count), with a count of None for an attribute."""

        def __getattribute__(self, member):
            value = super().__getattribute__(member)
            if member.startswith("_"):
                return value
            if not callable(value):
                calls.add((type(self).__name__, member, None))
                return value
            return lambda *arguments: (calls.add((type(self).__name__, member, len(arguments))), value(*arguments))[1]

        def __setattr__(self, member, value):
            if not member.startswith("_"):
                calls.add((type(self).__name__, member, None))
            super().__setattr__(member, value)

    def create_enum(class_name, **values):
        return type(class_name, (Recorded,), {key: Member(value, key) for key, value in values.items()})()

    def initialize_cuda(class_name, logger):
        calls.add((class_name, "__init__", 1))
        gpu.get_context()
        if gpu.driver_version < 580:
            logger.log(ILogger.ERROR, "CUDA initialization failure with error: 35")
            raise TypeError("pybind11::init(): factory function returned nullptr")

    class ILogger:
        INTERNAL_ERROR, ERROR = 0, 1

    class ITimingCache(Recorded):
        def __init__(self, data):
            self._keys = json.loads(data or "[]")  # A corrupt cache aborts the real library.

        def serialize(self):
            return memoryview(json.dumps(self._keys).encode())

    class IBuilderConfig(Recorded):
        _profile, _timing_cache, _resizes_activations = None, None, is_rtx

        def clear_flag(self, flag):
            pass

        def set_preview_feature(self, feature, enable):
            self._resizes_activations = enable and feature.name == "RUNTIME_ACTIVATION_RESIZE_10_10"

        def create_timing_cache(self, data):
            return ITimingCache(data)

        def set_timing_cache(self, cache, ignore_mismatch):
            self._timing_cache = cache
            return True

        def add_optimization_profile(self, profile):
            self._profile = profile._shapes
            return 0

    class IOptimizationProfile(Recorded):
        def __init__(self):
            self._shapes = {}

        def set_shape(self, name, min_shape, opt_shape, max_shape):
            self._shapes[name] = min_shape, opt_shape, max_shape

    class Builder(Recorded):
        def __init__(self, logger):
            initialize_cuda("Builder", logger)

        def create_builder_config(self):
            return IBuilderConfig()

        def create_optimization_profile(self):
            return IOptimizationProfile()

        def create_network(self, flags):
            assert flags == 1 << int(version.startswith("10.")), "the network is not strongly typed"
            return SimpleNamespace()

        def build_serialized_network(self, network, config):
            graph = module.miscompile(network.graph)
            inputs = onnx.load_model_from_string(graph).graph.input
            profile = config._profile or {value.name: [TensorSpec.read(value).shape({})] * 3 for value in inputs}
            gpu.counts.update(["builds"] if config._profile else ["builds", "static_builds"])
            if config._timing_cache is not None:
                gpu.counts["timing_cache_hits"] += bool(config._timing_cache._keys)
                config._timing_cache._keys.append(len(graph))
            header = {
                "version": module.__version__,
                "profile": profile,
                "resizes_activations": config._resizes_activations,
                "build": next(build_numbers),
                "size": len(graph),
            }
            return memoryview(json.dumps(header).encode() + b"\n" + graph)

    class ParserError(Recorded):
        def __init__(self, description):
            self._description = description

        def desc(self):
            return self._description

    class OnnxParser(Recorded):
        def __init__(self, network, logger):
            calls.add(("OnnxParser", "__init__", 2))
            self._network, self._error = network, None

        def parse(self, graph):
            self._network.graph, self._error = graph, find_parse_error(graph)
            return self._error is None

        @property
        def num_errors(self):
            return int(self._error is not None)

        def get_error(self, index):
            return ParserError(self._error)

    class Runtime(Recorded):
        def __init__(self, logger):
            initialize_cuda("Runtime", logger)
            self._logger = logger

        def deserialize_cuda_engine(self, plan):
            header, _, graph = bytes(plan).partition(b"\n")
            header = json.loads(header) if header.startswith(b"{") else {"version": None, "size": len(graph)}
            assert header["size"] == len(graph), "TensorRT was given a corrupt plan"
            if header["version"] != module.__version__ or header["build"] in module.unloadable_builds:
                self._logger.log(ILogger.ERROR, "The engine plan file is not compatible with this version of TensorRT")
                return None
            return ICudaEngine(graph, header, self._logger)

    class IRuntimeCache(Recorded):
        def __init__(self):
            self._kernels = []

        def serialize(self):
            return memoryview(json.dumps(self._kernels).encode())

        def deserialize(self, data):
            self._kernels = json.loads(data)
            return True

    class IRuntimeConfig(Recorded):
        _cache = None
        if is_rtx:
            cuda_graph_strategy = Member(0, "DISABLED")
            dynamic_shapes_kernel_specialization_strategy = Member(0, "LAZY")

            def create_runtime_cache(self):
                return IRuntimeCache()

            def set_runtime_cache(self, cache):
                self._cache = cache
                return True

        def set_execution_context_allocation_strategy(self, strategy):
            pass

    class ICudaEngine(Recorded):
        def __init__(self, graph, header, logger):
            self._graph, self._header, self._logger = graph, header, logger
            values = onnx.load_model_from_string(graph).graph
            self._specs = {value.name: TensorSpec.read(value) for value in (*values.input, *values.output)}

        @property
        def num_io_tensors(self):
            return len(self._specs)

        def get_tensor_name(self, index):
            return list(self._specs)[index]

        def get_tensor_mode(self, name):
            return Member(1, "INPUT") if name in self._header["profile"] else Member(2, "OUTPUT")

        def get_tensor_dtype(self, name):
            return Member(0, _DTYPE_NAMES[self._specs[name].dtype.name])

        def get_tensor_format(self, name):
            return Member(0, "LINEAR")

        def get_tensor_shape(self, name):
            return tuple(dim if isinstance(dim, int) else -1 for dim in self._specs[name].dims)

        def get_tensor_profile_shape(self, name, profile_index):
            return self._header["profile"][name]

        def create_runtime_config(self):
            return IRuntimeConfig()

        def create_execution_context(self, config):
            return IExecutionContext(self, config)

    class IExecutionContext(Recorded):
        def __init__(self, engine, config):
            self._engine, self._config, self._profile = engine, config, engine._header["profile"]
            self._shapes, self._addresses, self._scratch, self._has_new_shapes = {}, {}, (0, 0), True
            if is_rtx:
                self._specialization = config.dynamic_shapes_kernel_specialization_strategy.name
                assert self._specialization != "LAZY", "its compiler thread logs, and can deadlock on the GIL"
                self._compile_kernel("fallback")

        def set_input_shape(self, name, shape):
            min_shape, _, max_shape = self._profile[name]
            if not (np.less_equal(min_shape, shape).all() and np.less_equal(shape, max_shape).all()):
                self._engine._logger.log(ILogger.ERROR, "The shape is outside the profile")
                return False
            self._shapes[name], self._has_new_shapes = shape, True
            return True

        def get_tensor_shape(self, name):
            model = set_input_shapes(onnx.load_model_from_string(self._engine._graph), self._shapes)
            for value in model.graph.output:
                value.type.tensor_type.ClearField("shape")
            outputs = onnx.shape_inference.infer_shapes(model).graph.output
            return next(TensorSpec.read(value).dims for value in outputs if value.name == name)

        def set_tensor_address(self, name, address):
            self._addresses[name] = address
            return address % 256 == 0 and name in self._engine._specs

        def update_device_memory_size_for_shapes(self):
            max_shapes = (shapes[2] for shapes in self._profile.values())
            shapes = self._shapes.values() if self._engine._header["resizes_activations"] else max_shapes
            return _SCRATCH_BYTES_PER_ELEMENT * int(max(map(np.prod, shapes)))

        def set_device_memory(self, address, size):
            self._scratch = address, size

        def execute_async_v3(self, stream):
            gpu.get_context()
            address, size = self._scratch
            assert size >= self.update_device_memory_size_for_shapes()
            assert not (self._has_new_shapes and stream in gpu.captures), "the first run of a shape cannot be captured"
            is_replay = is_rtx and self._config.cuda_graph_strategy and not self._has_new_shapes
            self._has_new_shapes = False
            if is_rtx and self._specialization == "EAGER":
                self._compile_kernel(repr(self._shapes))
            try:
                counter = "graph_launches" if is_replay else "launches"
                gpu.launch(stream, self._engine._graph, self._shapes, self._addresses, counter)
            except RuntimeError as error:
                self._engine._logger.log(ILogger.ERROR, str(error))
                self._engine._logger.log(ILogger.ERROR, "cudaError 35")
                return False
            gpu.queue(stream, lambda: gpu.view(address, (size,)))
            return True

        def _compile_kernel(self, key):
            if key not in self._config._cache._kernels:
                gpu.counts["kernel_compilations"] += 1
                self._config._cache._kernels.append(key)

    enums = [
        create_enum("NetworkDefinitionCreationFlag", STRONGLY_TYPED=int(version.startswith("10."))),
        create_enum("BuilderFlag", TF32=6),
        create_enum("PreviewFeature", RUNTIME_ACTIVATION_RESIZE_10_10=1),
        create_enum("ExecutionContextAllocationStrategy", USER_MANAGED=2),
        create_enum("TensorIOMode", INPUT=1),
        create_enum("TensorFormat", LINEAR=0),
    ]
    if is_rtx:
        enums.append(create_enum("CudaGraphStrategy", WHOLE_GRAPH_CAPTURE=1))
        enums.append(create_enum("DynamicShapesKernelSpecializationStrategy", EAGER=1, NONE=2))
    module = SimpleNamespace(
        __spec__=ModuleSpec(name, None),
        __version__=version,
        calls=calls,
        miscompile=lambda graph: graph,
        unloadable_builds=set(),
        **{type(enum).__name__: enum for enum in enums},
        **{cls.__name__: cls for cls in (ILogger, Builder, OnnxParser, Runtime)},
    )
    return module
