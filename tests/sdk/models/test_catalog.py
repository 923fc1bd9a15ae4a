import tomllib
from pathlib import Path

import pytest

import sdk
from sdk.loader import resolve_model
from sdk.models.catalog import select_default_model


def test_list_models_matches_manifests():
    models = sdk.list_models()
    assert {"dtsn_x4", "fast_x2", "dhn_x3"} <= {model.name for model in models}
    assert all(model.purpose and resolve_model(model.name).model.manifest.scale == model.scale for model in models)


@pytest.mark.parametrize(("scale", "expected"), [(0.5, 2), (2, 2), (2.01, 3), (3, 3), (3.5, 4), (9, 4)])
def test_select_default_model_returns_smallest_covering_scale(scale, expected):
    assert select_default_model("fast", scale) == f"fast_x{expected}"


def test_version_matches_project_metadata():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    assert sdk.__version__ == project["version"]
