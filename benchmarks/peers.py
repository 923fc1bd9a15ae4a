"""Other runtimes, each with its default settings, as uint8-to-uint8 functions."""

from pathlib import Path

import ncnn
import numpy as np

from benchmarks.timing import UpscaleFunction, wrap_network
from engines.backends.openvino import import_openvino


def wrap_ncnn(parameters: Path) -> UpscaleFunction:
    """Return the network of a `.param` file, whose weights are in the `.bin` file beside it."""
    network = ncnn.Net()
    if network.load_param(str(parameters)) or network.load_model(str(parameters.with_suffix(".bin"))):
        raise SystemExit(f"ncnn cannot read {parameters}, or the .bin file beside it.")

    def infer(image: np.ndarray) -> np.ndarray:
        with network.create_extractor() as extractor:
            extractor.input(network.input_names()[0], ncnn.Mat(image[0]).clone())
            return np.array(extractor.extract(network.output_names()[0])[1])[None]

    return wrap_network(infer)


def wrap_openvino(graph: bytes) -> UpscaleFunction:
    """Return `graph` on OpenVINO, which computes in BF16 where the CPU has it."""
    core = import_openvino().Core()
    compiled = core.compile_model(core.read_model(graph), "CPU")
    return wrap_network(lambda image: compiled(image)[0])


def wrap_spandrel(weights: Path) -> UpscaleFunction:
    """Return PyTorch weights on spandrel."""
    import torch

    from export.importers.spandrel import load_descriptor

    model = load_descriptor(weights)
    return wrap_network(lambda image: model(torch.from_numpy(image)).numpy())
