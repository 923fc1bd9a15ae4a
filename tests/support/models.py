"""Small models with random weights, written without PyTorch, and result comparison."""

import numpy as np

from engines.graph.builder import GraphBuilder
from engines.graph.fp16 import convert_to_fp16
from engines.utils.files import hash_bytes
from export.writer import write_model
from sdk.models.architectures import ARCHITECTURES, STAGES
from sdk.models.manifest import ErrorMetrics, Manifest, SizeConstraints, StageMetadata
from sdk.models.model import Model
from sdk.pixel_formats.alpha import upsample_nearest
from sdk.pixel_formats.base import make_image_spec


def compute_max_abs_error(a, b):
    assert a.shape == b.shape
    return np.abs(a.astype(np.float64) - b.astype(np.float64)).max()


def build_stage_graph(stage, scale=2, *, gain=1.0, multiple=1, conditioned=False):
    """Has a halo of 2. With a `gain` over 65,504, it overflows FP16 where the image is nearly white.

    With `conditioned`, the stochastic stage also reads the deterministic stage's output.
    """
    rng = np.random.default_rng(len(stage))
    graph = GraphBuilder(stage)
    conditioned = conditioned and stage == "stochastic"
    for name in STAGES[stage].default_inputs + ("deterministic",) * conditioned:
        graph.add_input(make_image_spec(name, 1 if name == "image" else scale))
    image = "image"
    if multiple > 1:
        image = graph.add_node(
            "DepthToSpace", graph.add_node("SpaceToDepth", image, blocksize=multiple), blocksize=multiple
        )
    if gain != 1:
        root = float(np.sqrt(gain))
        image = graph.add_node("Relu", graph.add_node("Mul", graph.add_node("Mul", image, root), root))
        image = graph.add_node("Mul", graph.add_node("Mul", image, 1 / root), 1 / root)
    features = graph.add_node("Relu", graph.add_node("Conv", "image", rng.normal(0, 0.2, (8, 3, 3, 3)), pads=[1] * 4))
    subpixels = graph.add_node("Conv", features, rng.normal(0, 0.03, (3 * scale**2, 8, 3, 3)), pads=[1] * 4)
    if conditioned:
        subpixels = graph.add_node("SpaceToDepth", "deterministic", blocksize=scale)
        mixed = graph.add_node("Conv", subpixels, rng.normal(0, 0.03, (3 * scale**2, 3 * scale**2, 1, 1)))
        subpixels = graph.add_node("Add", subpixels, mixed)
    if stage == "fusion":
        subpixels = graph.add_node("Add", subpixels, graph.add_node("SpaceToDepth", "stochastic", blocksize=scale))
    result = graph.add_node("DepthToSpace", subpixels, blocksize=scale)
    if stage != "stochastic":
        result = graph.add_node(
            "Add", result, "deterministic" if stage == "fusion" else upsample_nearest(graph, image, scale)
        )
    graph.add_output(result, make_image_spec(stage, scale))
    return graph.build()


def write_tiny_model(directory, kind="dtsn", scale=2, sizes=None, **options):
    """Write a model, and return the path of its last graph."""
    graphs, stages = {}, {}
    for name in ARCHITECTURES[kind].stages:
        graph = build_stage_graph(name, scale, **options)
        graphs[name] = {"fp32": graph.SerializeToString(), "fp16": convert_to_fp16(graph).SerializeToString()}
        stages[name] = StageMetadata(
            inputs={value.name: 3 for value in graph.graph.input},
            channels=3,
            halo=2,
            widest=3 * scale**2,
            graphs={precision: hash_bytes(data) for precision, data in graphs[name].items()},
            verified={"fp32": ErrorMetrics(psnr=100, max_levels=0), "fp16": ErrorMetrics(psnr=70, max_levels=0.3)},
        )
    manifest = Manifest(kind=kind, scale=scale, sizes=sizes or SizeConstraints(), stages=stages)
    write_model(Model(directory / "tiny.json", manifest, graphs))
    return directory / "tiny.onnx"
