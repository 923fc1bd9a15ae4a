"""A model's graphs in the lower precisions."""

from collections.abc import Collection

import onnx

from engines.graph.fp16 import convert_to_fp16
from engines.interfaces import Precision
from engines.quantization.int8 import quantize_graph
from sdk.conversion.samples import SampleSet
from sdk.conversion.stage_runner import compile_stage, run_stages
from sdk.models.architectures import STAGES, StageName
from sdk.models.manifest import GraphPrecision
from sdk.models.model import Graphs


def add_precision_variants(
    model_graphs: Graphs, precisions: Collection[Precision], samples: SampleSet, recalibrate: Collection[StageName] = ()
) -> Graphs:
    """Return `model_graphs` with the missing `precisions` added, and the INT8 graphs of `recalibrate` rebuilt."""
    graphs: dict[StageName, dict[GraphPrecision, bytes]] = {
        stage: dict(variants) for stage, variants in model_graphs.items()
    }
    fp32_graphs = {stage: onnx.load_model_from_string(variants["fp32"]) for stage, variants in graphs.items()}
    tensors = None
    for stage, variants in graphs.items():
        if "fp16" in precisions and "fp16" not in variants:
            variants["fp16"] = convert_to_fp16(fp32_graphs[stage]).SerializeToString()
        if "int8" in precisions and STAGES[stage].role == "reference":
            # It is small, and sample images do not give the range of its inputs.
            variants["int8"] = variants["fp32"]
        elif "int8" in precisions and ("int8" not in variants or stage in recalibrate):
            if tensors is None:
                stage_functions = {name: compile_stage(graph) for name, graph in fp32_graphs.items()}
                tensors = [run_stages(stage_functions, image) for image in samples.calibration]
            feeds = [{key: values[key] for key in stage_functions[stage].input_names} for values in tensors]
            variants["int8"] = quantize_graph(fp32_graphs[stage], feeds).SerializeToString()
    return graphs
