import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import trainers
from sdk import ModelError, NotFoundError, OptionError, Upscaler
from sdk.loader import resolve_model
from sdk.models.architectures import ARCHITECTURES, STAGES
from sdk.models.catalog import PRETRAINED_DIRECTORY, list_pretrained_models
from sdk.models.manifest import ErrorMetrics, Manifest, SizeConstraints, StageMetadata, read_manifest


@pytest.fixture
def directory(tiny_model_path, tmp_path):
    return Path(shutil.copytree(tiny_model_path.parent, tmp_path / "modèle 模型"))


@st.composite
def manifests(draw):
    kind, numbers = draw(st.sampled_from(list(ARCHITECTURES))), st.integers(1, 99)

    def stage(name):
        precisions = {"fp32", *draw(st.sets(st.sampled_from(["fp16", "int8"])))}
        error = ErrorMetrics(psnr=draw(st.floats(0, 100)), max_levels=draw(st.floats(0, 255)))
        return StageMetadata(
            inputs=dict.fromkeys(STAGES[name].default_inputs, 3),
            channels=3,
            halo=draw(numbers),
            widest=draw(numbers),
            graphs=dict.fromkeys(precisions, "0" * 64),
            verified=dict.fromkeys(precisions, error),
        )

    sizes = SizeConstraints(multiple=draw(numbers), smallest=draw(numbers))
    return Manifest(
        kind=kind, scale=draw(numbers), sizes=sizes, stages={name: stage(name) for name in ARCHITECTURES[kind].stages}
    )


@given(manifests(), st.sampled_from(["a", "my.model.v2", "a.int8"]))
def test_manifest_round_trips_with_unique_file_names(tmp_path_factory, manifest, name):
    path = tmp_path_factory.getbasetemp() / f"{name}.json"
    path.write_bytes(manifest.to_bytes())
    assert read_manifest(path) == manifest
    files = manifest.list_files(path)
    assert len(set(files)) == len(files) and path.with_name(f"{name}.onnx") in files


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_read_manifest_accepts_windows_encodings(directory, encoding):
    path = directory / "tiny.json"
    before = read_manifest(path)
    path.write_text(path.read_text(), encoding=encoding, newline="\r\n")
    assert read_manifest(path) == before


def test_resolve_model_derives_options_from_file_name(directory):
    assert resolve_model(directory / "tiny.plan").plan
    assert resolve_model(directory / "tiny.fp16.onnx").precision == "fp16"
    assert Upscaler(directory / "tiny.deterministic.onnx").info.stages == ("deterministic",)
    with pytest.raises(OptionError, match="texture alone"):
        Upscaler(directory / "tiny.stochastic.onnx")
    with pytest.raises(OptionError, match="fp16, not fp32"):
        Upscaler(directory / "tiny.fp16.onnx", precision="fp32")


def test_resolve_model_prefers_local_plan_to_pretrained(directory, monkeypatch):
    for path in directory.iterdir():
        path.rename(path.with_name(path.name.replace("tiny", "dtsn_x4")))
    monkeypatch.chdir(directory)
    assert (Upscaler("dtsn_x4.plan", device="cpu").scale, Upscaler("dtsn_x4", detail=0).scale) == (2, 4)


@pytest.mark.parametrize(
    "name", ["dtsn_x5", "missing.onnx", "elsewhere/dtsn_x4.plan", "", "x" * 5000 + ".plan"], ids=len
)
def test_resolve_model_lists_pretrained_names_when_not_found(name):
    with pytest.raises(FileNotFoundError, match=r"one of: .*dtsn_x4"):
        Upscaler(name)


@pytest.mark.parametrize(
    ("file", "change", "error", "message"),
    [
        ("tiny.stochastic.onnx", lambda data: data[:-1], ModelError, "stochastic.onnx is corrupt.*sr-export"),
        ("tiny.deterministic.onnx", None, NotFoundError, "deterministic.onnx is missing"),
        ("tiny.json", lambda data: data[:50], ModelError, "corrupt"),
        ("tiny.json", lambda data: b"[]", ModelError, "keep its .json manifest"),
        ("tiny.json", lambda data: data.replace(b'"halo"', b'"hallo"'), ModelError, "hallo: unknown key"),
        ("tiny.json", lambda data: data.replace(b'"dtsn"', b'"single"'), ModelError, "has the stages"),
        ("tiny.json", lambda data: data.replace(b'"image"', b'"fusion"'), ModelError, "no earlier stage writes"),
        ("tiny.json", lambda data: json.dumps({"format_version": 99}).encode(), ModelError, "Upgrade"),
    ],
)
def test_read_model_names_corrupt_file(directory, file, change, error, message):
    path = directory / file
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    with pytest.raises(error, match=message):
        Upscaler(directory / "tiny.onnx")


def test_pretrained_directory_fits_size_budget_without_unlisted_files():
    listed = {
        file
        for name in list_pretrained_models()
        for file in resolve_model(name).model.manifest.list_files(PRETRAINED_DIRECTORY / f"{name}.json")
    }
    assert listed == set(PRETRAINED_DIRECTORY.iterdir()) - set(PRETRAINED_DIRECTORY.glob("*.json"))
    weights = Path(trainers.__file__).parent.glob("shipped/*/*")
    assert sum(path.stat().st_size for path in (*PRETRAINED_DIRECTORY.iterdir(), *weights)) < 25_000_000
