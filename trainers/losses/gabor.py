"""The orientation loss, on a bank of Gabor filters."""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

KERNEL_SIZE = 51
_MIN_FREQUENCY, _MAX_FREQUENCY, _FREQUENCY_COUNT = 0.07, 0.7, 4
_ORIENTATION_COUNT = 18
_ENVELOPES = ((1, 1), (2, 1), (1, 2))


@cache
def build_gabor_bank() -> Tensor:
    """Return 216 complex 51×51 filters, whose real and imaginary parts are the paper's 432.

    The width along the wave is Manjunath and Ma's (1996): adjacent frequencies meet at half their peak. Each
    envelope sums to one, and the response to a constant is kept.
    """
    step = (_MAX_FREQUENCY / _MIN_FREQUENCY) ** (1 / (_FREQUENCY_COUNT - 1))
    y, x = np.mgrid[:KERNEL_SIZE, :KERNEL_SIZE] - KERNEL_SIZE // 2
    filters = []
    for frequency in _MIN_FREQUENCY * step ** np.arange(_FREQUENCY_COUNT):
        bandwidth = (step - 1) * frequency / ((step + 1) * math.sqrt(2 * math.log(2)))
        sigma = 1 / (2 * math.pi * bandwidth)
        for angle in np.arange(_ORIENTATION_COUNT) * math.pi / _ORIENTATION_COUNT:
            parallel, normal = x * math.cos(angle) + y * math.sin(angle), y * math.cos(angle) - x * math.sin(angle)
            for length, width in _ENVELOPES:
                envelope = np.exp(-((parallel / length) ** 2 + (normal / width) ** 2) / (2 * sigma**2))
                filters.append(envelope / envelope.sum() * np.exp(2j * math.pi * frequency * parallel))
    return torch.from_numpy(np.stack(filters).astype(np.complex64))


class OrientationLoss(nn.Module):
    """Equation 3, from `error` = result − ground truth, which is zero outside the patch."""

    spectra: Tensor

    def __init__(self, patch_size: int) -> None:
        super().__init__()
        # Large enough that the transform's wrap-around falls outside the patch.
        self.size = 16 * math.ceil(max(patch_size + KERNEL_SIZE // 2, KERNEL_SIZE) / 16)
        self.register_buffer("spectra", torch.fft.fft2(build_gabor_bank(), s=(self.size, self.size)), persistent=False)

    def forward(self, error: Tensor, sample_count: int | None) -> Tensor:
        """With `sample_count`, an unbiased estimate from that many random pairings of a patch and a complex filter."""
        if sample_count is None:
            return torch.stack([self._compute_response(error, spectrum) for spectrum in self.spectra]).mean()
        patches, filters = (torch.randint(len(x), [sample_count], device=error.device) for x in (error, self.spectra))
        return self._compute_response(error.index_select(0, patches), self.spectra[filters][:, None])

    def _compute_response(self, error: Tensor, spectra: Tensor) -> Tensor:
        height, width = error.shape[2:]
        filtered = torch.fft.ifft2(torch.fft.fft2(error, s=(self.size, self.size)) * spectra)
        start = KERNEL_SIZE // 2
        return torch.view_as_real(filtered)[..., start : start + height, start : start + width, :].abs().mean()
