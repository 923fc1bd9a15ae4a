"""Resolves the `references` argument to images, or to a source that searches for them."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

import numpy as np
from PIL import Image

from engines.utils.files import get_cache_directory, hash_bytes
from sdk.errors import InputError, InputTypeError
from sdk.image_io.discovery import find_images, is_image_path
from sdk.reference.image import DEFAULT_RESULT_COUNT, ReferenceImage

MAX_REFERENCE_COUNT = 64


@runtime_checkable
class ReferenceSource(Protocol):
    """Searches for images of the scene that an input shows. `ReferenceLibrary` implements it; a web search could."""

    def find(self, query: np.ndarray, count: int) -> Iterable[Any]:
        """Search for reference images.

        Args:
            query: The input, as an H×W×3 uint8 RGB array.
            count: The maximum number of results that will be consumed.

        Returns:
            Paths, PIL images or RGB arrays, best first.
        """


class ReferenceProvider:
    """Supplies the reference images of each input, from any valid `references` argument. False if it is empty."""

    def __init__(self, references: Any, *, bgr: bool = False, planar: bool = False) -> None:
        if isinstance(references, str | os.PathLike):
            references = open_references(Path(references))
        self._source: ReferenceSource | None = None
        if isinstance(references, Image.Image) or getattr(references, "ndim", 4) < 4:
            images = [references]
        elif isinstance(references, ReferenceSource):
            self._source, images = references, []
        elif isinstance(references, Iterable):
            images = list(islice(references, MAX_REFERENCE_COUNT + 1))
        else:
            raise InputTypeError(
                f"references has type {type(references).__name__}; expected images, paths or a ReferenceLibrary."
            )
        if len(images) > MAX_REFERENCE_COUNT:
            raise InputError(
                f"references has more than {MAX_REFERENCE_COUNT} images. Pass a ReferenceLibrary to select among them."
            )
        self._images = [ReferenceImage(image, bgr=bgr, planar=planar) for image in images]

    def __bool__(self) -> bool:
        return self._source is not None or bool(self._images)

    def get_references(self, query: np.ndarray) -> list[ReferenceImage]:
        """Return the fixed images, or the source's best results for the H×W×3 uint8 RGB `query`."""
        if self._source is None:
            return self._images
        results = self._source.find(query, DEFAULT_RESULT_COUNT)
        return [ReferenceImage(image) for image in islice(results, DEFAULT_RESULT_COUNT)]


def open_references(path: Path) -> ReferenceSource | list[Path]:
    """Open an image, an index or a directory. A directory of more than four images is indexed in the user cache."""
    image_paths = find_images(path) if path.is_dir() else [path] if is_image_path(path) else []
    if 0 < len(image_paths) <= DEFAULT_RESULT_COUNT:
        return image_paths
    from sdk.reference.retrieval.library import ReferenceLibrary

    if not image_paths:
        return ReferenceLibrary(path)
    index_path = get_cache_directory("indexes") / f"{hash_bytes(bytes(path.resolve()))[:32]}.index"
    return ReferenceLibrary.build(path, index_path)
