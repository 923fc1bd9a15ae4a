"""A plug-in network for sr-train.

pip install examples/custom_network
sr-train --preset examples/custom_network/espcn.toml --data photos/ -o runs/espcn
sr-export runs/espcn -o deployed/
"""

from torch import Tensor, nn
from torch.nn import functional as F


class Espcn(nn.Module):
    """ESPCN (Shi et al., 2016), as a residual over bilinear upsampling.

    sr-train calls the entry point with the scale and the preset's `arguments`. The module maps N×3×H×W RGB in [0, 1]
    to the same at `scale` times the size.
    """

    def __init__(self, scale: int, channels: int = 64) -> None:
        super().__init__()
        self.scale = scale
        self.layers = nn.Sequential(
            nn.Conv2d(3, channels, 5, padding=2),
            nn.Tanh(),
            nn.Conv2d(channels, channels // 2, 3, padding=1),
            nn.Tanh(),
            nn.Conv2d(channels // 2, 3 * scale**2, 3, padding=1),
            nn.PixelShuffle(scale),
        )

    def forward(self, image: Tensor) -> Tensor:
        return F.interpolate(image, scale_factor=self.scale, mode="bilinear") + 0.1 * self.layers(image - 0.5)
