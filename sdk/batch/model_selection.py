"""Choosing a pretrained model for each image when the user names none."""

from pathlib import Path

from sdk.batch.images import ImageOptions
from sdk.batch.worker import WorkerConfig
from sdk.image_io.reader import read_header
from sdk.models.catalog import list_pretrained_models, select_default_model

LOSSY_IMAGE_FAMILY = "restore"

_DEFAULT_SCALE = 4


def select_image_model(source: Path, config: WorkerConfig, options: ImageOptions) -> str:
    """Return the smallest pretrained model that covers the output size, from the family that suits `source`.

    References require DHN. Only the cascade has a `detail` option, so setting that selects DTSN for lossy images too.
    """
    header = read_header(source)
    height, width = options.compute_output_size(header.size, _DEFAULT_SCALE)
    scale = max(height / header.size[0], width / header.size[1])
    if config.references:
        return select_default_model("dhn", scale)
    has_restoring_model = any(name.startswith(LOSSY_IMAGE_FAMILY) for name in list_pretrained_models())
    is_restorable = header.is_lossy and config.upscaler.detail == 1 and has_restoring_model
    return select_default_model(LOSSY_IMAGE_FAMILY if is_restorable else "dtsn", scale)
