"""The non-saturating GAN loss."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def adversarial_loss(logits: Sequence[Tensor], *, is_real: bool) -> Tensor:
    """Return the cross-entropy of a discriminator's `logits` against the label `is_real`, averaged over its heads."""
    return torch.stack([F.softplus(-head.float() if is_real else head.float()).mean() for head in logits]).mean()
