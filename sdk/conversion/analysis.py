"""Verifies and measures a model's graphs, and records the results in a manifest."""

import math
from collections.abc import Collection, Iterable, Sequence

import onnx

from engines.backends.onnx_reference import OnnxReferenceBackend
from engines.backends.openvino import OpenVinoBackend
from engines.graph.static_shapes import set_input_shapes
from engines.graph.tensor_spec import TensorSpec
from engines.interfaces import Precision
from engines.utils.files import hash_bytes
from sdk.conversion.halo import measure_halos
from sdk.conversion.samples import SampleSet, crop_or_pad
from sdk.conversion.stage_runner import StageFunctions, compile_stage, get_verification_backend
from sdk.conversion.verification import MIN_PSNR, compare_stage_outputs
from sdk.errors import ModelError
from sdk.models.architectures import ARCHITECTURES, StageName
from sdk.models.manifest import ErrorMetrics, Manifest, SizeConstraints, StageMetadata, get_graph_precision
from sdk.models.model import Graphs

_EVALUATOR_SIDE_LENGTH = 48
"""The size of the images for ONNX's reference evaluator, which is slow."""


def build_manifest(
    graphs: Graphs,
    scale: int,
    constraints: SizeConstraints,
    samples: SampleSet,
    *,
    precisions: Collection[Precision],
    required: Collection[Precision] = (),
    references: StageFunctions | None = None,
) -> Manifest:
    """Compare each of `precisions` with the `references`, or with FP32 for a stage that has none.

    A precision that does not match is omitted, with its graphs. If it is FP32 or `required`, that is an error.
    """

    def load_graph(stage: StageName, precision: Precision) -> onnx.ModelProto:
        return onnx.load_model_from_string(graphs[stage][get_graph_precision(precision)])

    fp32_stages = {stage: compile_stage(load_graph(stage, "fp32")) for stage in graphs}
    reference_stages = {**fp32_stages, **(references or {})}
    verified: dict[StageName, dict[Precision, ErrorMetrics]] = {stage: {} for stage in graphs}
    for precision in (candidate for candidate in MIN_PSNR if candidate in ("fp32", *precisions, *required)):
        backend, images = get_verification_backend(precision), samples.verification
        if backend is None:
            if precision in required:
                raise ModelError(f"This CPU cannot verify {precision}. Export on one that has it, or omit it.")
            continue
        if isinstance(backend, OnnxReferenceBackend):
            images = [
                crop_or_pad(image, (_EVALUATOR_SIDE_LENGTH, _EVALUATOR_SIDE_LENGTH), constraints)
                for image in images[:4]
            ]
        stage_functions = (
            fp32_stages
            if precision == "fp32"
            else {s: compile_stage(load_graph(s, precision), precision) for s in graphs}
        )
        for stage, metrics in compare_stage_outputs(stage_functions, reference_stages, images).items():
            if metrics.psnr >= MIN_PSNR[precision]:
                verified[stage][precision] = metrics
            elif precision == "fp32" or precision in required:
                raise ModelError(_format_mismatch(stage, precision, metrics, stage in (references or {})))

    halos, blend = measure_halos(fp32_stages, [*samples.patterns, *samples.verification], constraints)
    stages = {
        stage: StageMetadata(
            inputs=_get_channel_counts(load_graph(stage, "fp32").graph.input),
            channels=_get_channel_counts(load_graph(stage, "fp32").graph.output)[stage],
            halo=halos[stage],
            widest=_measure_peak_elements(load_graph(stage, "fp32"), samples.patterns[0].shape[2:]),
            graphs={key: hash_bytes(data) for key, data in graphs[stage].items() if key in verified[stage]},
            verified=verified[stage],
        )
        for stage in graphs
    }
    kind = next(kind for kind, architecture in ARCHITECTURES.items() if architecture.stages == tuple(graphs))
    return Manifest(kind=kind, scale=scale, sizes=constraints, blend=blend, stages=stages)


def _format_mismatch(stage: str, precision: Precision, metrics: ErrorMetrics, from_pytorch: bool) -> str:
    hint = "Check the weights for NaN, and that the network is one that ONNX can express."
    return (
        f"The {stage} stage in {precision} does not match {'PyTorch' if from_pytorch else 'its FP32 graph'}: "
        f"{metrics.psnr} dB (expected {MIN_PSNR[precision]:g}), maximum error {metrics.max_levels:g} code values. "
        + (hint if precision == "fp32" else "Choose another --precision.")
    )


def _get_channel_counts(values: Iterable[onnx.ValueInfoProto]) -> dict[str, int]:
    return {value.name: value.type.tensor_type.shape.dim[1].dim_value for value in values}


def _measure_peak_elements(graph: onnx.ModelProto, size: Sequence[int]) -> int:
    sizes = dict(zip(("height", "width"), size, strict=True))
    static_graph = set_input_shapes(
        graph, {value.name: TensorSpec.read(value).shape(sizes) for value in graph.graph.input}
    )
    return max(1, round(OpenVinoBackend().get_max_tensor_size(static_graph) / math.prod(size)))
