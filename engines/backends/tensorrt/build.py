"""Builds a plan: plain, strongly typed, with one optimization profile."""

import json
from typing import Any

from engines.backends.tensorrt import rtx
from engines.backends.tensorrt.library import RTX, TensorRtLibrary
from engines.cuda.device import Device
from engines.graph.program import ProgramStep
from engines.graph.simplify import simplify_graph
from engines.graph.static_shapes import set_input_shapes
from engines.utils.cache import CacheEntry
from engines.utils.files import hash_bytes

CACHE_VERSION = 1
"""Increment it when earlier plans must not be used. Exported plans then count as stale too."""


def compute_plan_key(library: TensorRtLibrary, step: ProgramStep, gpu: Device | None) -> str:
    """Return the hash of what a plan is built from and for. The plan's own bytes differ from build to build."""
    graph_hash = hash_bytes(step.graph.SerializeToString())
    facts = [CACHE_VERSION, graph_hash, _get_profile_shapes(step), library.get_build_info(gpu)]
    return hash_bytes(json.dumps(facts, sort_keys=True).encode())


def build_plan(library: TensorRtLibrary, step: ProgramStep, gpu: Device | None) -> bytes:
    """Return a plan for `step`, with static shapes if its profile holds one size. `gpu` must be active."""
    trt, operation = library.trt, f"cannot build the {step.graph.graph.name} graph"
    graph, shapes = simplify_graph(step.graph), _get_profile_shapes(step)
    if step.sizes.min == step.sizes.max:
        graph, shapes = set_input_shapes(graph, {name: shape for name, (shape, _, _) in shapes.items()}), {}
    builder = library.create_builder()
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    if not parser.parse(graph.SerializeToString()):
        raise library.create_error(operation, parser.get_error(0).desc() if parser.num_errors else None)

    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # It has the precision of FP16, and 16-bit images rely on FP32.
    config.max_aux_streams = 0  # The scheduler already overlaps requests.
    if shapes:
        profile = builder.create_optimization_profile()
        try:
            for name, (min_shape, opt_shape, max_shape) in shapes.items():
                profile.set_shape(name, min_shape, opt_shape, max_shape)
        except (RuntimeError, ValueError) as error:
            raise library.create_error(operation, str(error)) from error
        if config.add_optimization_profile(profile) < 0:
            raise library.create_error(operation)

    if library.name == RTX:
        timing_cache = None  # TensorRT-RTX times nothing when it builds.
        if not rtx.set_compute_capability(trt, config, gpu):
            raise library.create_error(operation)
    else:
        # Without it, a context needs the scratch memory of the profile's largest shape, whatever the shape in use.
        config.set_preview_feature(trt.PreviewFeature.RUNTIME_ACTIVATION_RESIZE_10_10, True)
        timing_cache = _TimingCache(config, library.get_build_info(gpu))
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise library.create_error(operation)
    if timing_cache:
        timing_cache.save()
    return bytes(plan)


class _TimingCache:
    """The kernel timings of earlier builds. `CacheEntry` verifies a checksum, as a corrupt one aborts the process."""

    def __init__(self, config: Any, build_info: dict[str, str]) -> None:
        self._entry = CacheEntry("plans", f"{hash_bytes(json.dumps(build_info, sort_keys=True).encode())}.timing")
        for data in (self._entry.read() or b"", b""):  # TensorRT rejects a cache from another driver.
            self._cache = config.create_timing_cache(data)
            if self._cache is not None and config.set_timing_cache(self._cache, False):
                break

    def save(self) -> None:
        if self._cache is not None:
            self._entry.write(bytes(self._cache.serialize()))


def _get_profile_shapes(step: ProgramStep) -> dict[str, list[tuple[int, ...]]]:
    profile = step.sizes.min, step.sizes.opt, step.sizes.max
    return {name: [spec.shape(sizes) for sizes in profile] for name, spec in step.inputs.items()}
