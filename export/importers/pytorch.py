"""Converts PyTorch networks to stage graphs."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from onnxscript.optimizer import optimize
from torch import nn

from engines.graph.builder import IR_VERSION, OPSET
from engines.graph.proto import set_repeated_field
from export.stage import ExportStage
from sdk.conversion.stage_runner import StageFunction
from sdk.errors import ModelError
from sdk.models.architectures import STAGES, STANDALONE_STAGES, StageName
from sdk.models.manifest import SizeConstraints
from sdk.pixel_formats.base import make_image_spec
from trainers.storage.weights import LoadedWeights, Phase

_PHASES: dict[StageName, tuple[Phase, ...]] = {
    "deterministic": ("deterministic", "refine", "twin"),
    "stochastic": ("stochastic",),
    "fusion": ("fusion", "rectify"),
    "ihn": ("ihn",),
    "ehn": ("ehn",),
}
_MAX_FOLDED_ELEMENTS = 2**26
_EXAMPLE_SIZE = (40, 56)


def convert_weights(weights: LoadedWeights, path: Path, stage: StageName) -> ExportStage:
    """Convert the `weights` that `sr-train` wrote to `path`."""
    phase = weights.header.phase
    if phase in _PHASES["deterministic"] + _PHASES["ihn"] and stage in STANDALONE_STAGES:
        stage = "ihn" if phase == "ihn" else "deterministic"  # `adapt_first_stage` converts between them.
    if phase not in _PHASES[stage]:
        raise ModelError(f"{path} holds {weights.header.phase} weights, which cannot be the {stage} stage.")
    return convert_network(weights.network, stage, weights.header.scale, channels=STAGES[stage].input_channels)


def convert_network(
    network: nn.Module, stage: StageName, scale: int, sizes: SizeConstraints | None = None, channels: int = 3
) -> ExportStage:
    """Export `network`, whose `forward` takes the stage's inputs, as an FP32 graph."""
    sizes = sizes or SizeConstraints()

    def run_network(*inputs: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return network(*map(torch.tensor, inputs)).numpy()

    return ExportStage(
        scale,
        {"fp32": _export_graph(network, stage, scale, sizes, channels).SerializeToString()},
        StageFunction(_get_input_names(network, stage), run_network),
        sizes,
    )


def _get_input_names(network: nn.Module, stage: StageName) -> tuple[str, ...]:
    """Return the tensor that each argument of `forward` takes. A network may declare them as `input_names`."""
    return tuple(getattr(network, "input_names", STAGES[stage].default_inputs))


def _export_graph(
    network: nn.Module, stage: StageName, scale: int, sizes: SizeConstraints, channels: int
) -> onnx.ModelProto:
    specs = [
        make_image_spec(name, 1 if name == "image" else scale, channels) for name in _get_input_names(network, stage)
    ]
    size = sizes.fixed or [sizes.round_up(length) for length in _EXAMPLE_SIZE]
    example = tuple(torch.zeros(spec.shape(dict(zip(("height", "width"), size, strict=True)))) for spec in specs)
    dynamic = None if sizes.fixed else [dict.fromkeys((2, 3), torch.export.Dim.DYNAMIC) for _ in specs]
    try:
        with _suppress_logging():
            program = torch.onnx.export(
                network, example, dynamic_shapes=dynamic, opset_version=OPSET, verbose=False,
                input_names=[spec.name for spec in specs], output_names=[stage],
            )  # fmt: skip
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().splitlines()[0]
        raise ModelError(f"PyTorch cannot export the {stage} network to ONNX: {reason}") from error
    assert program
    # By default it does not fold arithmetic on large weights, which hides them from the quantizer.
    with _suppress_logging():
        optimize(program.model, input_size_limit=_MAX_FOLDED_ELEMENTS, output_size_limit=_MAX_FOLDED_ELEMENTS)
    model = program.model_proto
    graph = model.graph
    graph.name, model.ir_version = stage, IR_VERSION
    set_repeated_field(graph.input, (spec.value_info() for spec in specs))
    set_repeated_field(
        graph.output,
        [
            make_image_spec(
                stage, scale, channels if stage in STANDALONE_STAGES else STAGES[stage].output_channels
            ).value_info()
        ],
    )
    del graph.value_info[:]
    # The metadata holds stack traces, with paths of the exporting machine.
    parts: list[Any] = [model, graph, *graph.node, *graph.initializer]
    for part in parts:
        del part.metadata_props[:]
    _store_weights_in_fp16(graph)
    return model


def _store_weights_in_fp16(graph: onnx.GraphProto) -> None:
    """Store the weights that FP16 holds exactly in FP16, behind a cast that every backend folds."""
    casts = []
    for tensor in graph.initializer:
        values = numpy_helper.to_array(tensor)
        fp16_values = np.clip(values, -(2**15), 2**15).astype(np.float16) if values.dtype == np.float32 else None
        if fp16_values is not None and fp16_values.ndim == 4 and (fp16_values == values).all():
            casts.append(helper.make_node("Cast", [f"{tensor.name}.stored"], [tensor.name], to=tensor.data_type))
            tensor.CopyFrom(numpy_helper.from_array(fp16_values, casts[-1].input[0]))
    set_repeated_field(graph.node, [*casts, *graph.node])


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """Silence the exporter's warnings about its own internals."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous_level)
