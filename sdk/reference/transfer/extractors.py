"""Extraction and fusion of reference detail for one region of the input, for each value of `matching`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import cv2
import numpy as np

from sdk.imaging.resize import downsample_plane
from sdk.reference.alignment.optical_flow import Warp, estimate_warp
from sdk.reference.alignment.photometric import (
    blur_plane,
    match_illumination,
    match_illumination_globally,
    upsample_plane,
)
from sdk.reference.alignment.registration import RegisteredReference
from sdk.reference.homography import transform_points
from sdk.reference.transfer.fusion import MAX_CONFIDENCE, fuse_residuals
from sdk.reference.transfer.networks import DhnRunner

LOW_CORRELATION_REASON = "It does not match: after alignment, it correlates with almost none of the input."
_NO_OVERLAP_REASON = "It does not match: it covers none of the input."
_BLURRED_REASON = "It has no more detail than the input: it is blurred or was upscaled."

_ODDS_FACTOR = 0.55
"""Real references have correlated errors, unlike the synthetic ones that the EHN's confidence is trained on."""
_HIGH_CORRELATION, _MIN_CORRELATED_FRACTION = 0.8, 0.01
"""A reference is rejected unless this fraction of the area that it covers reaches this correlation."""
_FADE_CORRELATION_RANGE = (0.3, 0.55)
_MIN_SHARPNESS_RATIO = 1.12
"""High-frequency energy of a reference over that of its IHN reconstruction. An upscaled image has about 1."""


@dataclass(frozen=True)
class InputRegion:
    """A tile of the input, with its halo."""

    luma: np.ndarray
    grid: np.ndarray
    """The coordinates of its pixels in the input."""
    intermediate: np.ndarray
    """The IHN's output for `luma`."""


@dataclass(frozen=True)
class ExtractedDetail:
    """One reference's weighted residual and its weight, at output resolution."""

    warp: Warp
    detail: np.ndarray
    weight: np.ndarray


class DetailExtractor(Protocol):
    """One method of local alignment and fusion."""

    def extract_detail(self, region: InputRegion, reference: RegisteredReference) -> ExtractedDetail | str:
        """Return the detail that `reference` adds to `region`, or the reason why it adds none."""

    def fuse_details(self, details: Sequence[ExtractedDetail]) -> tuple[np.ndarray, list[np.ndarray]]:
        """Return the fused residual, and the normalized weight of each reference."""


@dataclass(frozen=True)
class FlowExtractor:
    """Aligns by optical flow, and weights each pixel by the EHN's confidence."""

    runner: DhnRunner

    def extract_detail(self, region: InputRegion, reference: RegisteredReference) -> ExtractedDetail | str:
        scale = self.runner.scale
        if not _create_global_warp(region, reference, scale).get_valid_mask().any():
            return _NO_OVERLAP_REASON
        warp = estimate_warp(region.luma, region.grid, reference.luma, reference.homographies, scale)
        aligned = match_illumination(warp.apply(cv2.INTER_LANCZOS4), region.luma, scale)
        downsampled, valid_mask = downsample_plane(aligned, scale), warp.get_valid_mask()
        eroded_mask = cv2.erode(valid_mask.astype(np.float32), np.ones((3, 3)))
        correlation = _compute_local_correlation(region.luma, downsampled) * eroded_mask
        if (correlation > _HIGH_CORRELATION).sum() <= _MIN_CORRELATED_FRACTION * valid_mask.sum():
            return LOW_CORRELATION_REASON
        reconstruction = self.runner.run_ihn(downsampled)
        if _compute_sharpness_ratio(aligned, reconstruction, valid_mask, scale) < _MIN_SHARPNESS_RATIO:
            return _BLURRED_REASON
        detail, confidence = self.runner.run_ehn(aligned - reconstruction, reconstruction, region.intermediate)
        # Within the EHN's small receptive field, optical flow can make unrelated content fit.
        fade = upsample_plane(np.interp(correlation, _FADE_CORRELATION_RANGE, (0, 1)).astype(np.float32), scale)
        return ExtractedDetail(warp, fade * detail, fade * np.minimum(confidence, MAX_CONFIDENCE))

    def fuse_details(self, details: Sequence[ExtractedDetail]) -> tuple[np.ndarray, list[np.ndarray]]:
        return fuse_residuals([(extracted.detail, extracted.weight) for extracted in details], _ODDS_FACTOR)


@dataclass(frozen=True)
class PatchExtractor:
    """The published method: one homography, patch matching, and fusion by equation 6."""

    runner: DhnRunner

    def extract_detail(self, region: InputRegion, reference: RegisteredReference) -> ExtractedDetail | str:
        from sdk.reference.alignment import patch_matching

        scale = self.runner.scale
        warp = _create_global_warp(region, reference, scale)
        aligned, valid_mask = warp.apply(cv2.INTER_LANCZOS4), warp.get_valid_mask()
        if not valid_mask.any():
            return _NO_OVERLAP_REASON
        reconstruction = self.runner.run_ihn(downsample_plane(aligned, scale))
        if _compute_sharpness_ratio(aligned, reconstruction, valid_mask, scale) < _MIN_SHARPNESS_RATIO:
            return _BLURRED_REASON
        output_mask = valid_mask.repeat(scale, 0).repeat(scale, 1)
        gain, offset = match_illumination_globally(reconstruction, region.intermediate, output_mask)
        adjusted = gain * reconstruction + offset
        # The paper's EHN has no input from the query, so the reference stands in for it.
        detail, _ = self.runner.run_ehn(gain * (aligned - reconstruction), adjusted, adjusted)
        matches = patch_matching.match_patches(255 * region.intermediate, 255 * adjusted, output_mask)
        return ExtractedDetail(warp, *patch_matching.accumulate_patches(matches, detail))

    def fuse_details(self, details: Sequence[ExtractedDetail]) -> tuple[np.ndarray, list[np.ndarray]]:
        numerator = sum(extracted.detail for extracted in details)
        denominator = np.maximum(sum(extracted.weight for extracted in details), np.finfo(float).tiny)
        return numerator / denominator, [extracted.weight / denominator for extracted in details]


EXTRACTORS: dict[str, Callable[[DhnRunner], DetailExtractor]] = {"flow": FlowExtractor, "patches": PatchExtractor}


def _create_global_warp(region: InputRegion, reference: RegisteredReference, scale: int) -> Warp:
    return Warp(reference.luma, transform_points(region.grid, reference.homographies[0]), scale)


def _compute_local_correlation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the normalized cross-correlation of the high frequencies around each pixel."""
    a, b = first - blur_plane(first, 1), second - blur_plane(second, 1)
    return blur_plane(a * b, 4) / np.sqrt(blur_plane(a * a, 4) * blur_plane(b * b, 4) + 1e-12)


def _compute_sharpness_ratio(
    reference: np.ndarray, reconstruction: np.ndarray, valid_mask: np.ndarray, scale: int
) -> float:
    reference_energy, reconstruction_energy = (
        np.square(plane - blur_plane(plane, scale / 3))[::2, ::2] for plane in (reference, reconstruction)
    )
    mask = cv2.resize(valid_mask.astype(np.uint8), reference_energy.shape[::-1], interpolation=cv2.INTER_NEAREST)
    return float(cv2.mean(reference_energy, mask)[0] / (cv2.mean(reconstruction_energy, mask)[0] + 1e-12))
