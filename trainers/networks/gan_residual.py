"""The stochastic stage as published: a GAN's output minus that of its twin, which has the color loss only."""

from torch import Tensor, nn


class GanResidual(nn.Module):
    def __init__(self, gan: nn.Module, twin: nn.Module) -> None:
        super().__init__()
        self.gan = gan
        self.twin = twin

    def forward(self, image: Tensor, deterministic: Tensor | None = None) -> Tensor:
        """Return the stochastic component, signed and unclipped. It does not depend on `deterministic`."""
        return self.gan(image) - self.twin(image)
