import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch

from engines.graph.tensor_spec import TensorSpec
from export import writer
from export.command import main
from export.importers import pytorch
from export.job import export_model
from sdk import ModelError, Upscaler
from sdk.conversion import precisions
from sdk.conversion.halo import measure_halos
from sdk.conversion.samples import SAMPLE_IMAGE_DIRECTORY, to_float
from sdk.conversion.stage_runner import StageFunction, compile_stage
from sdk.conversion.verification import compare_stage_outputs
from sdk.loader import resolve_model
from sdk.models.catalog import list_pretrained_models
from sdk.models.manifest import SizeConstraints
from sdk.models.model import read_model
from tests.support.models import build_stage_graph, compute_max_abs_error, write_tiny_model
from trainers.preset_loader import load_options
from trainers.storage.weights import WEIGHTS_DIRECTORY, find_latest_weights, load_weights

STAGES = ("deterministic", "stochastic", "fusion")


@pytest.fixture(scope="module")
def exported_model(trained_run_directory, tmp_path_factory):
    return export_model(str(trained_run_directory), tmp_path_factory.mktemp("exported"))


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def run_in_pytorch(run, pixels):
    image = torch.tensor(to_float(pixels))
    deterministic, stochastic, fusion = (load_weights(find_latest_weights(run, stage)).network for stage in STAGES)
    return (
        fusion(image, deterministic(image), stochastic(image, deterministic(image)))[0]
        .permute(1, 2, 0)
        .clamp(0, 1)
        .numpy()
    )


def test_export_model_matches_pytorch(exported_model, trained_run_directory, sample_image):
    assert find_latest_weights(trained_run_directory, "fusion").stem == "rectify"
    names = {
        f"mine{stage}{suffix}.onnx"
        for stage in ("", ".deterministic", ".stochastic")
        for suffix in ("", ".fp16", ".int8")
    }
    assert set(read_directory(exported_model.path.parent)) == {"mine.json", *names}
    result = Upscaler(exported_model.path.with_suffix(".onnx"), device="cpu").run(sample_image / 255)
    assert compute_max_abs_error(result, run_in_pytorch(trained_run_directory, sample_image)) < 1e-5
    assert all({"fp32", "fp16", "int8"} <= set(stage.verified) for stage in exported_model.manifest.stages.values())


@pytest.mark.parametrize("name", list_pretrained_models())
def test_pretrained_graphs_match_pretrained_weights(name, sample_image):
    graphs = {stage: onnx.load_from_string(each["fp32"]) for stage, each in resolve_model(name).model.graphs.items()}
    networks = {stage: load_weights(find_latest_weights(WEIGHTS_DIRECTORY / name, stage)).network for stage in graphs}
    stages = {stage: compile_stage(graph) for stage, graph in graphs.items()}
    references = {
        stage: StageFunction(stages[stage].input_names, lambda *args, n=network: n(*map(torch.tensor, args)).numpy())
        for stage, network in networks.items()
    }
    image = to_float(sample_image[..., :1] if "ihn" in graphs else sample_image)
    metrics = compare_stage_outputs(stages, references, [image])
    assert max(each.max_levels for each in metrics.values()) < 0.05


def test_graphs_are_standard_dynamic_and_free_of_local_paths(exported_model):
    for path in [
        *exported_model.path.parent.glob("*.onnx"),
        *resolve_model("dtsn_x4").model.path.parent.glob("*.onnx"),
    ]:
        model = onnx.load(path)
        onnx.checker.check_model(model, full_check=True)
        assert {node.domain for node in model.graph.node} == {""}
        assert [dim.name for dim in TensorSpec.read(model.graph.input[0]).dims[2:]] == ["height", "width"]
        assert b"site-packages" not in path.read_bytes() and b"trainers/" not in path.read_bytes()


def test_int8_graph_quantizes_every_feature_convolution(exported_model):
    graph = onnx.load_model_from_string(exported_model.graphs["deterministic"]["int8"]).graph
    dequantized = {node.output[0] for node in graph.node if node.op_type == "DequantizeLinear"}
    floats = [node for node in graph.node if node.op_type == "Conv" and not set(node.input[:2]) <= dequantized]
    assert len(floats) == 2, "the first layer and the bilinear upsampling"


def test_measure_halos_finds_the_receptive_field(rng):
    chain = {stage: compile_stage(build_stage_graph(stage)) for stage in STAGES}
    images = [rng.random((1, 3, 30, 30), np.float32)]
    for constraints in (SizeConstraints(), SizeConstraints(fixed=(24, 32))):
        assert measure_halos(chain, images, constraints) == (dict.fromkeys(STAGES, 2), False)
        assert measure_halos(
            {"deterministic": StageFunction(("image",), lambda x: x / x.sum() * 1e5)}, images, constraints
        )[1]


@pytest.mark.slow
def test_stage_export_into_empty_directory_is_runnable(run_cli, tmp_path, monkeypatch, sample_image):
    monkeypatch.chdir(tmp_path)
    status, output = run_cli(main, "--stage", "fusion")
    assert status == 0 and "Wrote dtsn_x4." in output
    assert {path.name for path in tmp_path.glob("*.plan")} <= {"dtsn_x4.plan"}
    assert (
        compute_max_abs_error(Upscaler(tmp_path / "dtsn_x4.plan").run(sample_image), Upscaler().run(sample_image)) <= 1
    )


def test_stage_export_replaces_only_that_stage_and_its_plan(tiny_model_path, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    export_model(str(tiny_model_path), tmp_path / "out", precisions=["fp16"], export_format="plan")
    before = read_directory(tmp_path / "out")
    assert {"tiny.plan", "tiny.deterministic.plan", "tiny.stochastic.plan"} <= set(before)
    other = write_tiny_model(tmp_path, gain=4.0)
    export_model(str(other), tmp_path / "out", stage="deterministic", precisions=["fp16"])
    after = read_directory(tmp_path / "out")
    changed = {name for name in before if before[name] != after.get(name)}
    assert changed == {"tiny.json", *(f"tiny.deterministic.{end}" for end in ("onnx", "fp16.onnx", "plan"))}
    assert "tiny.deterministic.plan" not in after
    assert read_model(tmp_path / "out" / "tiny.json").manifest.stages["fusion"].plan


@pytest.mark.slow
def test_use_replaces_a_stage_and_data_recalibrates_it(run_cli, exported_model, tmp_path):
    (data := tmp_path / "data").mkdir()
    shutil.copy(SAMPLE_IMAGE_DIRECTORY / "waves.png", data)
    options = "--use", "deterministic=dtsn_x4", "--data", data, "--precision", "int8", "--name", "mixed", "-o", tmp_path
    assert run_cli(main, exported_model.path, *options)[0] == 0
    mixed, shipped = read_model(tmp_path / "mixed.json").graphs, resolve_model("dtsn_x4").model.graphs
    assert mixed["deterministic"]["fp32"] == shipped["deterministic"]["fp32"]
    assert mixed["deterministic"]["int8"] != shipped["deterministic"]["int8"]
    assert mixed["fusion"]["fp32"] == exported_model.graphs["fusion"]["fp32"] and "fp16" not in mixed["fusion"]


@pytest.mark.slow
def test_export_model_writes_nothing_on_pytorch_mismatch(exported_model, trained_run_directory, tmp_path, monkeypatch):
    directory = shutil.copytree(exported_model.path.parent, tmp_path / "out")
    before, convert = read_directory(directory), pytorch.convert_network

    def convert_with_offset(*arguments, **options):
        source = convert(*arguments, **options)
        exact = source.reference_function
        return replace(source, reference_function=replace(exact, function=lambda *inputs: exact(*inputs) + 1 / 255))

    monkeypatch.setattr(pytorch, "convert_network", convert_with_offset)
    with pytest.raises(ModelError, match="stochastic stage in fp32 does not match PyTorch"):
        export_model(str(trained_run_directory), directory, stage="stochastic")
    assert read_directory(directory) == before


def test_export_model_omits_an_inaccurate_precision(tiny_model_path, tmp_path, monkeypatch):
    def quantize_wrongly(model, feeds):
        wrong = build_stage_graph(model.graph.name)
        wrong.graph.node[1].op_type = "Neg"
        return wrong

    monkeypatch.setattr(precisions, "quantize_graph", quantize_wrongly)
    with pytest.raises(ModelError, match="in int8 does not match"):
        export_model(str(tiny_model_path), tmp_path, precisions=["int8"])
    assert not read_directory(tmp_path)
    export_model(str(tiny_model_path), tmp_path)
    assert not list(tmp_path.glob("*int8*"))


def test_write_model_keeps_the_old_model_on_full_disk(tmp_path, monkeypatch):
    write_tiny_model(tmp_path)
    before, stage_atomic_write, files = read_directory(tmp_path), writer.stage_atomic_write, []

    def fail_fifth_write(path):
        files.append(path)
        if len(files) == 5:
            raise OSError("No space left on device")
        return stage_atomic_write(path)

    monkeypatch.setattr(writer, "stage_atomic_write", fail_fifth_write)
    with pytest.raises(OSError, match="No space"):
        write_tiny_model(tmp_path, gain=4.0)
    assert read_directory(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nothing"], "no weights 'nothing'"),
        (["empty"], "no trained weights"),
        (["--stage", "rectify"], "--stage cannot be"),
        (["--format", "engine"], "--format cannot be"),
        (["--format", "plan", "--precision", "int8"], "needs fp16 or fp32"),
        (["--size", "480"], "WIDTHxHEIGHT"),
        (["--io", "int8"], "--io cannot be"),
        (["{tiny}", "--format", "onnx", "--size", "99999x99999"], "at most"),
        (["{tiny}", "--format", "triton", "--name", 'a"b'], "cannot be named"),
        (["--use", "fusion"], "STAGE=WEIGHTS"),
        (["--use", "fusion={tiny}"], "differ in scale"),
        (["{run}/fusion.safetensors"], "cannot be the deterministic stage"),
        (["{run}/fusion.safetensors", "--stage", "fusion"], "would not run"),
        (["--data", "empty"], "contains no images"),
        (["{tiny}", "--name", "theirs"], "theirs.onnx exists"),
    ],
)
def test_command_rejects_invalid_arguments_and_writes_nothing(
    run_cli, trained_run_directory, tiny_model_path, tmp_path, monkeypatch, arguments, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").mkdir()
    (tmp_path / "theirs.onnx").write_text("someone's work")
    status, output = run_cli(
        main, *(each.format(run=trained_run_directory, tiny=tiny_model_path) for each in arguments)
    )
    assert status == 1 and message in output
    assert {path.name for path in tmp_path.iterdir()} == {"empty", "theirs.onnx"}


def test_command_builds_plans_without_torch(tiny_model_path, tmp_path):
    pytest.importorskip("tensorrt_rtx")
    code = "import sys; sys.modules['torch'] = None; from export.command import main; main()"
    subprocess.run([sys.executable, "-c", code, tiny_model_path, "--format", "plan", "-o", tmp_path], check=True)
    assert len(list(tmp_path.glob("*.plan"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize(("stage", "scale"), [("deterministic", 4), ("stochastic", 3), ("fusion", 2)])
def test_paper_networks_export_and_run_on_each_backend(stage, scale, rng):
    from engines.backends.tensorrt.build import build_plan
    from engines.backends.tensorrt.library import RTX, TensorRtLibrary
    from engines.backends.torch.cpu import TorchCpuBackend
    from engines.graph.fp16 import convert_to_fp16
    from engines.graph.program import ProgramStep

    options = load_options("paper")
    network = (options.twin if stage == "stochastic" else getattr(options, stage)).network.build(scale).eval()
    source = pytorch.convert_network(network, stage, scale)
    graph = onnx.load_model_from_string(source.graphs["fp32"])
    high_resolution = rng.random((1, 3, 9 * scale, 11 * scale), np.float32)
    tensors = {
        "image": high_resolution[..., :9, :11].copy(),
        "deterministic": high_resolution,
        "stochastic": high_resolution / 9,
    }
    feed = {value.name: tensors[value.name] for value in graph.graph.input}
    expected = source.reference_function(*feed.values())
    for result in (
        compile_stage(graph)(*feed.values()),
        TorchCpuBackend().compile_function(graph, "fp32")(feed)[stage],
    ):
        assert compute_max_abs_error(result, expected) < 1e-4 * max(1, np.abs(expected).max())
    sizes = resolve_model("dtsn_x4").model.shape_profile
    assert build_plan(TensorRtLibrary(RTX), ProgramStep(convert_to_fp16(graph), replace(sizes, max=sizes.opt)), None)
