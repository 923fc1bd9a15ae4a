"""The IHN: luma and its edges, under equation 1 of DHN."""

from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.nn import functional as F

from sdk.errors import OptionError
from sdk.pixel_formats.luma import WEIGHTS
from trainers.data.batches import Batch
from trainers.losses.luma import luma_loss, to_luma
from trainers.networks.compact_generator import CompactGeneratorSpec
from trainers.networks.recurrent import Ihn
from trainers.storage.weights import get_weights_path, load_weights
from trainers.tasks.base import Losses, TrainingRun, TrainingTask
from trainers.utils.warm_start import transfer_weights


def merge_chroma(luma: Tensor, low_resolution: Tensor) -> Tensor:
    """Return RGB from upscaled `luma` and the bicubic chroma of `low_resolution`."""
    return luma + F.interpolate(low_resolution - to_luma(low_resolution), luma.shape[2:], mode="bicubic")


class IhnTask(TrainingTask):
    phase = "ihn"

    def __init__(self, run: TrainingRun) -> None:
        super().__init__(run)
        self.options = run.options.ihn
        self.spec = self.options.network
        self.trainable["main"] = self.spec.build(run.options.scale)

    @property
    def network(self) -> Ihn:
        return cast(Ihn, self.trainable["main"])

    def compute_losses(self, batch: Batch) -> Losses:
        luma, target = to_luma(batch.low_resolution), to_luma(batch.target)
        with self.autocast():
            result, edges = self.network.predict_with_edges(luma)
        edge_loss = F.mse_loss(edges.float(), self.network.compute_edge_map(target))
        error = luma_loss(result - target) if self.options.error == "root" else F.mse_loss(result, target)
        terms = {"luma": error, "edges": self.options.edge_weight * edge_loss}
        yield "main", terms | self.compute_flicker_term(luma, result)

    def predict(self, image: Tensor) -> Tensor:
        return merge_chroma(self.network(to_luma(image)), image)

    def warm_start(self, init: Path) -> None:
        """A deterministic stage of the same width serves too: the IHN starts as that network on a gray image."""
        if init.is_file() or get_weights_path(init, "ihn").exists():
            return super().warm_start(init)
        weights, spec = load_weights(get_weights_path(init, "deterministic")), self.options.network
        source = weights.header.network
        if not isinstance(source, CompactGeneratorSpec) or source.channels != spec.channels or spec.enlarge_first:
            raise OptionError(f"--init is {source}, which does not fit the IHN {spec}. Use a preset with that network.")
        state = weights.network.state_dict()
        state["head.weight"] = state["head.weight"].sum(dim=1, keepdim=True)
        state["head.thresholds"] = state["head.thresholds"].abs().sum(dim=2, keepdim=True)
        by_color = state["tail.weight"].unflatten(0, (-1, 3))
        state["tail.weight"] = torch.einsum("pc...,c->p...", by_color, by_color.new_tensor(WEIGHTS))
        transfer_weights(self.network, state, self.run.options.scale, weights.header.scale)
        self.sources["init"] = weights.checksum
        return None
