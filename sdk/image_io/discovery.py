"""Finding files in directories."""

import os
from dataclasses import dataclass
from pathlib import Path

from sdk.errors import InputError, NotFoundError
from sdk.image_io.reader import list_input_suffixes


@dataclass(frozen=True)
class DirectoryListing:
    """The sorted contents of a directory tree."""

    files: list[Path]
    hidden_paths: list[Path]
    """Files and directories whose names start with a dot. Such directories are not entered."""
    duplicate_directories: list[Path]
    """Symbolic links to directories that were already listed."""


def is_image_path(path: Path) -> bool:
    """Return whether the suffix of `path` is that of a readable image format."""
    return path.suffix.lower() in list_input_suffixes()


def list_directory(directory: Path, *, excluded_directory: Path | None = None) -> DirectoryListing:
    """List `directory` recursively, following symbolic links. Raises `OSError` for an unreadable subdirectory."""

    def raise_error(error: OSError) -> None:
        raise error

    files, hidden_paths, duplicate_directories = list[Path](), list[Path](), list[Path]()
    excluded, visited = excluded_directory and excluded_directory.resolve(), set[Path]()
    for parent, directory_names, file_names in os.walk(directory, onerror=raise_error, followlinks=True):
        visited.add(Path(parent).resolve())
        hidden_paths += [Path(parent, name) for name in (*directory_names, *file_names) if name.startswith(".")]
        files += [Path(parent, name) for name in file_names if not name.startswith(".")]
        targets = {name: Path(parent, name).resolve() for name in directory_names if not name.startswith(".")}
        duplicate_directories += [Path(parent, name) for name, target in targets.items() if target in visited]
        directory_names[:] = sorted(
            name for name, target in targets.items() if target not in visited and target != excluded
        )
    return DirectoryListing(sorted(files), sorted(hidden_paths), sorted(duplicate_directories))


def find_images(directory: Path, *, skip: Path | None = None) -> list[Path]:
    """Return the sorted paths in and below `directory` that have an image suffix.

    Hidden entries and the subdirectory `skip` are excluded.

    Raises:
        NotFoundError: `directory` is not a directory.
        InputError: It contains no images.
    """
    if not directory.is_dir():
        raise NotFoundError(f"{directory} is not a directory. Pass a directory of images.")
    paths = [path for path in list_directory(directory, excluded_directory=skip).files if is_image_path(path)]
    if not paths:
        raise InputError(f"{directory} contains no images. Pass a directory with files such as .png, .jpg or .tif.")
    return paths
