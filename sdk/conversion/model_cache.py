"""Imported models in the user cache."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from engines.utils.cache import CacheEntry
from engines.utils.files import hash_bytes
from sdk.models.manifest import Manifest
from sdk.models.model import Model

CACHE_VERSION = 2
"""Increment it when conversion or verification changes."""


def load_cached_model(path: Path, source_key: str, create_model: Callable[[], Model]) -> Model:
    """Return the model cached under `source_key`, calling `create_model` on a miss. It is named after `path`."""
    key = hash_bytes(f"{CACHE_VERSION} {source_key}".encode())
    manifest_entry, manifest_path = CacheEntry("models", f"{key}.json"), path.with_suffix(".json")

    def get_graph_entry(stage: str, precision: str) -> CacheEntry:
        return CacheEntry("models", f"{key}.{stage}.{precision}.onnx")

    with manifest_entry.acquire_lock():
        if manifest_data := manifest_entry.read():
            manifest = Manifest.model_validate_json(manifest_data)
            graphs = {
                name: {precision: get_graph_entry(name, precision).read() or b"" for precision in stage.graphs}
                for name, stage in manifest.stages.items()
            }
            if all(all(variants.values()) for variants in graphs.values()):
                return Model(manifest_path, manifest, graphs)

        model = create_model()
        for name, variants in model.graphs.items():
            for precision, data in variants.items():
                get_graph_entry(name, precision).write(data)
        manifest_entry.write(model.manifest.to_bytes())
    return replace(model, path=manifest_path)
