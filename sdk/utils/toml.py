"""Reading and layering TOML tables."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sdk.errors import OptionError


def read_toml(path: Path) -> dict[str, Any]:
    """Parse a UTF-8 TOML file, with or without a byte order mark."""
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise OptionError(f"{path} is not valid UTF-8 TOML: {error}") from error


def merge_tables(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Merge `changes` into `base` recursively. A table with `extends`, or of another `kind`, replaces the old one."""
    merged = dict(base)
    for key, value in changes.items():
        old = base.get(key)
        is_update = isinstance(old, dict) and isinstance(value, dict) and "extends" not in value
        if is_update and value.get("kind") in (None, base[key].get("kind")):
            value = merge_tables(base[key], value)
        merged[key] = value
    return merged
