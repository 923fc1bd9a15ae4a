"""Computes the luma residual that references add to an input, in tiles, which bound the memory."""

import logging
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import cv2
import numpy as np

from engines.graph.tensor_spec import TensorSpec
from sdk.adapters.base import ImageAdapter
from sdk.inference.executor import TileExecutor
from sdk.inference.tiling import Tile, split_into_tiles
from sdk.models.manifest import SizeConstraints
from sdk.pixel_formats.base import HEIGHT, WIDTH
from sdk.reference.alignment.optical_flow import make_pixel_grid
from sdk.reference.alignment.registration import ReferenceReport, register_reference
from sdk.reference.features import detect_input_features
from sdk.reference.sources import ReferenceProvider
from sdk.reference.transfer.extractors import EXTRACTORS, LOW_CORRELATION_REASON, ExtractedDetail, InputRegion
from sdk.reference.transfer.networks import DhnRunner

log = logging.getLogger(__name__)

_MAX_TILE_AREA, _TILE_HALO = 384**2, 24
"""In input pixels."""
_MAX_THREAD_COUNT = 4


def transfer_detail(
    source: ImageAdapter, references: ReferenceProvider, executor: TileExecutor, matching: str, *, explain: bool
) -> tuple[np.ndarray, list[ReferenceReport]]:
    """Return the N×1×H×W residual to add to the IHN's output, and the reports of each image's references in turn."""
    runner = DhnRunner(executor, executor.select_precision(source.format))
    images = runner.convert_to_rgb(source)
    residuals = np.zeros((len(images), 1, *(runner.scale * length for length in source.size)), np.float32)
    reports = []
    for image, residual in zip(images, residuals[:, 0], strict=True):
        reports += _transfer_image_detail(image.transpose(1, 2, 0), references, runner, matching, residual, explain)
    return residuals, reports


def _transfer_image_detail(
    image: np.ndarray,
    references: ReferenceProvider,
    runner: DhnRunner,
    matching: str,
    residual: np.ndarray,
    explain: bool,
) -> list[ReferenceReport]:
    """Write the residual of the H×W×3 float `image` to `residual`."""
    luma = cv2.cvtColor(np.ascontiguousarray(image), cv2.COLOR_RGB2GRAY)
    size, scale, extractor = (luma.shape[0], luma.shape[1]), runner.scale, EXTRACTORS[matching](runner)
    reference_images = references.get_references(_convert_to_uint8(image))
    register = partial(
        register_reference, input_features=detect_input_features(_convert_to_uint8(luma)), input_size=size, scale=scale
    )
    # With at least two threads, the alignment of one reference overlaps the inference on another.
    with ThreadPoolExecutor(min(_MAX_THREAD_COUNT, max(2, os.cpu_count() or 2)), "sr-reference") as pool:
        registrations = list(pool.map(register, reference_images))
        accepted = [(report, reference) for report, reference in registrations if reference]
        for report, _ in accepted:
            report.share = np.zeros(size, np.float32)
            report.aligned = np.zeros(residual.shape, np.uint8) if explain else None
        drop_reasons = {id(report): LOW_CORRELATION_REASON for report, _ in accepted}

        tiles = split_into_tiles(size, SizeConstraints(), _TILE_HALO, _MAX_TILE_AREA, max(size)) if accepted else ()
        for tile in tiles:
            rows, columns = tile.spans["height"].input_range, tile.spans["width"].input_range
            tile_luma = luma[rows.start : rows.stop, columns.start : columns.stop].copy()
            region = InputRegion(tile_luma, make_pixel_grid(rows, columns), runner.run_ihn(tile_luma))
            results = pool.map(partial(extractor.extract_detail, region), [reference for _, reference in accepted])
            contributions: list[tuple[ReferenceReport, ExtractedDetail]] = []
            for (report, _), result in zip(accepted, results, strict=True):
                if isinstance(result, str):
                    drop_reasons[id(report)] = result
                else:
                    contributions.append((report, result))
            if contributions:
                detail, weights = extractor.fuse_details([extracted for _, extracted in contributions])
                _copy_valid_region(detail, residual, tile, scale)
                for (report, extracted), weight in zip(contributions, weights, strict=True):
                    _copy_valid_region(weight[scale // 2 :: scale, scale // 2 :: scale], report.share, tile, 1)
                    if explain:
                        mask = extracted.warp.get_valid_mask().repeat(scale, 0).repeat(scale, 1)
                        aligned = _convert_to_uint8(extracted.warp.apply()) * mask
                        _copy_valid_region(aligned, report.aligned, tile, scale)

    for report, _ in accepted:
        if report.share is not None and not report.share.any():
            report.dropped, report.share, report.aligned = drop_reasons[id(report)], None, None
    reports = [report for report, _ in registrations]
    if not any(report.used for report in reports):
        log.warning("No reference matches the image, so it is upscaled without any. `explain` gives the reasons.")
    return reports


def _convert_to_uint8(values: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray((np.clip(values, 0, 1) * 255).round(), np.uint8)


def _copy_valid_region(tile_values: np.ndarray, destination: np.ndarray | None, tile: Tile, scale: int) -> None:
    """Copy `tile_values`, without the halo, to the tile's position in `destination`."""
    assert destination is not None
    spec = TensorSpec("plane", destination.dtype, (HEIGHT.scale_by(scale), WIDTH.scale_by(scale)))
    view = tile.get_output_view(destination, spec)
    np.asarray(view.array)[...] = tile_values[view.slices]
