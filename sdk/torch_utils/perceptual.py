"""VGG-16 features and the LPIPS distance. Requires the `train` extra."""

import os
from collections.abc import Iterable, Sequence
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from sdk.errors import ModelError, NotFoundError
from sdk.torch_utils.state_dict import load_state_dict

WEIGHTS_VARIABLE = "SR_SDK_VGG16"
"""The environment variable that names a local safetensors file to use instead of the download."""

_REPOSITORY = "timm/vgg16.tv_in1k"
_BLOCKS = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


def build_vgg_layers() -> dict[str, nn.Module]:
    """Return VGG-16's layers by name (`conv1_1`, `relu1_1`, `pool1`, ...), in torchvision's order."""
    layers: dict[str, nn.Module] = {}
    input_channels = 3
    for block, (channels, depth) in enumerate(_BLOCKS, 1):
        for index in range(1, depth + 1):
            layers[f"conv{block}_{index}"] = nn.Conv2d(input_channels, channels, 3, padding=1)
            layers[f"relu{block}_{index}"] = nn.ReLU(inplace=True)
            input_channels = channels
        layers[f"pool{block}"] = nn.MaxPool2d(2)
    return layers


class Vgg16(nn.Module):
    """Frozen ImageNet VGG-16: maps RGB in [0, 1] to the feature maps named in `outputs`, in the network's order."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, outputs: Sequence[str]) -> None:
        super().__init__()
        layers = build_vgg_layers()
        self.output_indices = [list(layers).index(name) for name in outputs]
        self.features = nn.Sequential(*list(layers.values())[: max(self.output_indices) + 1])
        path = _fetch_weights()
        try:
            with safe_open(path, "pt") as file:
                self.load_state_dict({key: file.get_tensor(key) for key in self.state_dict()})
        except SafetensorError as error:
            raise ModelError(f"{path} does not hold VGG-16 ({error}). Use the file from {_REPOSITORY}.") from error
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("deviation", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        x = ((image - self.mean) / self.deviation).contiguous(memory_format=torch.channels_last)
        feature_maps = []
        for index, layer in enumerate(self.features):
            x = layer(x)
            if index in self.output_indices:
                feature_maps.append(x)
        return feature_maps


class Lpips(nn.Module):
    """LPIPS-VGG (Zhang et al., 2018), with the channel weights of the `lpips` package."""

    def __init__(self) -> None:
        super().__init__()
        self.vgg = Vgg16([f"relu{block}_{depth}" for block, (_, depth) in enumerate(_BLOCKS, 1)])
        weights = load_state_dict(Path(str(distribution("lpips").locate_file("lpips/weights/v0.1/vgg.pth"))))
        self.weights = nn.ParameterList(weights[f"lin{i}.model.1.weight"].flatten() for i in range(len(_BLOCKS)))
        self.requires_grad_(False)

    def forward(self, prediction: Tensor, target: Tensor) -> Tensor:
        return self.distance(self.vgg(prediction), self.vgg(target))

    def distance(self, prediction_maps: Sequence[Tensor], target_maps: Sequence[Tensor]) -> Tensor:
        """Return the batch's mean distance, from two outputs of `vgg`."""
        terms = [
            ((_normalize_channels(actual) - _normalize_channels(expected)).square().mean(dim=(0, 1, 2)) * weight).sum()
            for actual, expected, weight in zip(prediction_maps, target_maps, self.weights, strict=True)
        ]
        return torch.stack(terms).sum()

    def score_images(self, images: Iterable[np.ndarray], ground_truth: np.ndarray) -> list[float]:
        """Return the distance of each uint8 H×W×3 RGB image from `ground_truth`."""
        with torch.inference_mode():
            outputs = (self.vgg(torch.tensor(image).permute(2, 0, 1)[None] / 255) for image in (ground_truth, *images))
            target_maps = next(outputs)
            return [float(self.distance(prediction_maps, target_maps)) for prediction_maps in outputs]


def _normalize_channels(features: Tensor) -> Tensor:
    """Return N×H×W×C float32 features with unit length along C."""
    pixels = features.permute(0, 2, 3, 1).float()
    return pixels * (pixels.square().sum(dim=-1, keepdim=True) + 1e-20).rsqrt()


def _fetch_weights() -> Path:
    if local_path := os.environ.get(WEIGHTS_VARIABLE):
        return Path(local_path)
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(_REPOSITORY, "model.safetensors"))
    except OSError as error:
        raise NotFoundError(
            f"VGG-16 could not be downloaded from huggingface.co/{_REPOSITORY}. "
            f"Download its model.safetensors on another machine, and set {WEIGHTS_VARIABLE} to that file."
        ) from error
