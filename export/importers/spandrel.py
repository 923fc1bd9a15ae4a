"""Converts third-party PyTorch weights, through spandrel."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import spandrel
from torch import Tensor, nn

from export.importers.pytorch import convert_network
from export.stage import ExportStage
from sdk.conversion.onnx_adapter import create_fixed_size_constraints
from sdk.conversion.samples import crop_or_pad
from sdk.conversion.stage_runner import compile_stage
from sdk.conversion.verification import MIN_PSNR, compute_error_metrics
from sdk.errors import BackendError, ModelError
from sdk.models.architectures import StageName
from sdk.models.manifest import SizeConstraints
from trainers.networks.third_party import load_descriptor

log = logging.getLogger(__name__)

_FIXED_SIZE = 192
"""Every common attention window size divides it."""


class _SpandrelWrapper(nn.Module):
    """The network as spandrel calls it, without the padding and clipping that it adds."""

    def __init__(self, descriptor: spandrel.ImageModelDescriptor) -> None:
        super().__init__()
        self.network, self.call = descriptor.model, descriptor._call_fn

    def forward(self, image: Tensor) -> Tensor:
        return self.call(self.network, image)


def convert_spandrel_model(path: Path, stage: StageName) -> ExportStage:
    """Convert a third-party weights file."""
    return convert_descriptor(load_descriptor(path), path, stage)


def convert_descriptor(descriptor: spandrel.ImageModelDescriptor, path: Path, stage: StageName) -> ExportStage:
    """Convert the network of `descriptor`, which was read from `path`."""
    _fold_reparameterized_layers(descriptor.model)
    network, channels = _SpandrelWrapper(descriptor).eval(), descriptor.input_channels
    last_error = None
    for constraints in _iterate_size_constraints(descriptor.size_requirements):
        try:
            source = convert_network(network, stage, descriptor.scale, constraints, channels)
            if constraints.fixed:
                log.info(
                    "%s does not export with a dynamic size, so it takes tiles of %d×%d.", path.name, *constraints.fixed
                )
            if constraints.fixed or _supports_dynamic_shapes(source, channels):
                return source
        except (ModelError, BackendError) as error:
            last_error = error
    raise ModelError(f"{path} cannot be exported. {last_error}")


def _fold_reparameterized_layers(network: nn.Module) -> None:
    """SPAN's layers assign to their own weights in each forward pass, which crashes the tracer. Do that once."""
    for module in network.modules():
        if callable(update := getattr(module, "update_params", None)):
            update()
            module.update_params = lambda: None  # type: ignore[assignment]


def _iterate_size_constraints(requirements: spandrel.SizeRequirements) -> Iterator[SizeConstraints]:
    constraints = SizeConstraints(multiple=requirements.multiple_of, smallest=max(requirements.minimum, 1))
    if not requirements.square:
        yield constraints
    size = constraints.round_up(_FIXED_SIZE)
    yield create_fixed_size_constraints((size, size))


def _supports_dynamic_shapes(source: ExportStage, channels: int) -> bool:
    """A network that branches on its input's size exports as if it always took the example's branch."""
    assert source.reference_function
    function = compile_stage(onnx.load_model_from_string(source.graphs["fp32"]))
    noise = np.random.default_rng(0).random((1, channels, 96, 96), np.float32)
    images = [crop_or_pad(noise, size, source.sizes) for size in ((64, 96), (67, 35))]
    return (
        compute_error_metrics([(function(image), source.reference_function(image)) for image in images]).psnr
        >= MIN_PSNR["fp32"]
    )
