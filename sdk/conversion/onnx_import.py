"""Loads a third-party ONNX file as a model: it is adapted and verified once, and the result is cached."""

import logging
from pathlib import Path

import onnx

from engines.cuda import driver
from engines.interfaces import Precision
from engines.utils.files import hash_bytes
from sdk.conversion import analysis
from sdk.conversion.model_cache import load_cached_model
from sdk.conversion.onnx_adapter import adapt_graph, read_onnx
from sdk.conversion.precisions import add_precision_variants
from sdk.conversion.samples import load_samples
from sdk.models.architectures import StageName
from sdk.models.manifest import PRECISIONS
from sdk.models.model import Model

log = logging.getLogger(__name__)

_STAGE: StageName = "deterministic"


def import_onnx_model(path: Path, requested_precision: str, cpu_only: bool) -> Model:
    """Return the model in the ONNX file at `path`. `requested_precision` is the caller's option, or `auto`."""
    graph = read_onnx(path)
    precisions: list[Precision] = [precision for precision in PRECISIONS if precision == requested_precision]
    if not precisions:
        # Verifying FP16 on a CPU is slow, and only a GPU gains from it.
        precisions = ["bf16", "int8", "fp16"] if not cpu_only and driver.get_device_count() else ["bf16", "int8"]
    source_key = f"{hash_bytes(graph.SerializeToString())} {precisions}"
    return load_cached_model(path, source_key, lambda: _create_model(graph, path, precisions))


def _create_model(graph: onnx.ModelProto, path: Path, precisions: list[Precision]) -> Model:
    log.info("Analyzing %s. This is done once.", path.name)
    adapted = adapt_graph(graph, str(path))
    samples = load_samples(None, adapted.sizes, {_STAGE: adapted.graph})
    graphs = add_precision_variants({_STAGE: {"fp32": adapted.graph.SerializeToString()}}, precisions, samples)
    manifest = analysis.build_manifest(graphs, adapted.scale, adapted.sizes, samples, precisions=precisions)
    verified_graphs = {precision: graphs[_STAGE][precision] for precision in manifest.stages[_STAGE].graphs}
    return Model(path, manifest, {_STAGE: verified_graphs})
