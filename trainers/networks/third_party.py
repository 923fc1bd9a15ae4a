"""Any architecture that spandrel recognizes from its tensors."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from sdk.errors import ModelError, OptionError
from sdk.torch_utils.state_dict import load_state_dict
from sdk.utils.schema import StrictModel

if TYPE_CHECKING:
    from spandrel import ImageModelDescriptor


class ThirdPartySpec(StrictModel):
    kind: Literal["spandrel"]
    architecture: str
    """For information. The tensors determine the network."""

    def build(self, scale: int) -> nn.Module:
        raise OptionError(f"A {self.architecture} network is built from its weights. Pass them with --init.")


class ThirdPartyNetwork(nn.Module):
    """Takes RGB of any size, without spandrel's clipping. A grayscale network runs on each channel."""

    def __init__(self, descriptor: "ImageModelDescriptor") -> None:
        super().__init__()
        self.descriptor, self.network = descriptor, descriptor.model

    def forward(self, image: Tensor) -> Tensor:
        count, _, height, width = image.shape
        descriptor = self.descriptor
        right, bottom = descriptor.size_requirements.get_padding(width, height)
        padded = F.pad(image, (0, right, 0, bottom), mode="replicate").contiguous()
        output = descriptor._call_fn(self.network, padded.view(-1, descriptor.input_channels, *padded.shape[2:]))
        output = output.reshape(count, -1, *output.shape[2:])
        return output[..., : height * descriptor.scale, : width * descriptor.scale].float()


def build_descriptor(state: Mapping[str, Any], path: Path) -> "ImageModelDescriptor":
    """Return the FP32 upscaler that `state`, which was read from `path`, describes."""
    import spandrel

    try:
        with warnings.catch_warnings(action="ignore"):  # Raised by the architecture's own code.
            descriptor = spandrel.ModelLoader().load_from_state_dict(spandrel.canonicalize_state_dict(dict(state)))
    except (spandrel.UnsupportedModelError, RuntimeError, AttributeError, TypeError, KeyError) as error:
        raise ModelError(
            f"spandrel does not know the network in {path}. Export it to ONNX with its own code."
        ) from error
    channels = descriptor.input_channels, descriptor.output_channels
    if not isinstance(descriptor, spandrel.ImageModelDescriptor) or channels not in ((1, 1), (3, 3)):
        raise ModelError(
            f"{path} is for {descriptor.purpose}, from {channels[0]} channels to {channels[1]}. "
            "Expected an upscaler of grayscale or RGB."
        )
    return descriptor.to(torch.float32).eval()


def load_descriptor(path: Path) -> "ImageModelDescriptor":
    """Read a third-party weights file, tensors only. spandrel's own loader would also run TorchScript."""
    return build_descriptor(load_state_dict(path), path)
