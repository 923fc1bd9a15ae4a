"""The functions that Ray workers run. A worker keeps its `Upscaler` from one task to the next."""

from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from engines.utils.files import get_stat_signature
from sdk.batch.images import EncodedImage, ImageOptions, UpscaleFunction, upscale_image_file
from sdk.config import UpscalerConfig
from sdk.image_io.discovery import find_images
from sdk.image_io.formats import ImageFormat
from sdk.upscaler import Upscaler


@dataclass(frozen=True)
class WorkerConfig:
    """The options of a worker's `Upscaler`, and the references for its images."""

    upscaler: UpscalerConfig
    references: Path | None = None

    def bind_references(self, upscaler: Upscaler) -> UpscaleFunction:
        """Return `upscaler.run` with `references` bound."""
        if self.references is None:
            return upscaler.run
        from sdk.reference.sources import ReferenceProvider

        return partial(upscaler.run, references=ReferenceProvider(self.references))

    def get_references_key(self) -> object:
        """Return a value that changes when any reference file does."""
        path = self.references
        files = [] if path is None else find_images(path) if path.is_dir() else [path]
        return [(str(file), get_stat_signature(file)) for file in files]


@lru_cache(2)
def get_cached_upscaler(config: UpscalerConfig) -> Upscaler:
    """Return this process's `Upscaler` for `config`."""
    return Upscaler.from_config(config)


@lru_cache(1)
def _get_cached_function(config: WorkerConfig) -> UpscaleFunction:
    return config.bind_references(get_cached_upscaler(config.upscaler))


def process_image(config: WorkerConfig, source: Path, image_format: ImageFormat, options: ImageOptions) -> EncodedImage:
    """Run `upscale_image_file` with the cached `Upscaler`."""
    model_scale = get_cached_upscaler(config.upscaler).scale
    return upscale_image_file(_get_cached_function(config), model_scale, source, image_format, options)
