import json
import sys

import pytest

from engines import registry
from sdk.commands import bench


@pytest.mark.slow
def test_bench_reports_timings_and_skipped_precisions(run_cli, tiny_model_path, tmp_path):
    choices = "--backend", "openvino", "--precision", "fp32", "--precision", "int8"
    options = "--size", "32x16", "--seconds", 0.1, "--json", tmp_path / "report.json"
    status, printed = run_cli(bench.main, "-m", tiny_model_path, *choices, *options)
    report = json.loads((tmp_path / "report.json").read_text())
    (timing,) = report["timings"]
    assert status == 0 and "frames/s" in printed and list(report["left_out"]) == ["openvino int8"]
    assert (report["width"], timing["backend"], timing["precision"]) == (32, "openvino", "fp32")
    assert 0 < timing["p50_ms"] <= timing["p90_ms"] <= timing["p99_ms"]
    assert min(timing["frames_per_second"], timing["first_call_ms"], timing["peak_memory_mb"]) > 0


def test_bench_info_gives_reason_for_each_backend(run_cli, tiny_model_path, tmp_path, monkeypatch):
    monkeypatch.setattr(registry.driver, "get_device_count", lambda: 0)
    monkeypatch.setitem(sys.modules, "engines.backends.torch.cpu", None)
    choices = "--backend", "openvino", "--backend", "torch"
    status, printed = run_cli(bench.main, "--info", "-m", tiny_model_path, *choices, "--json", tmp_path / "info.json")
    rows = {
        (row["backend"], row["device"]): row for row in json.loads((tmp_path / "info.json").read_text())["backends"]
    }
    assert status == 0 and "frames/s" not in printed
    assert {key: row["is_available"] for key, row in rows.items()} == {
        ("openvino", "cpu"): True,
        ("torch", "cpu"): False,
        ("torch", "cuda"): False,
    }
    assert "NVIDIA GPU" in rows["torch", "cuda"]["reason"] and "Install torch" in rows["torch", "cpu"]["reason"]
    assert "Ran tiny" in printed and "NVIDIA GPU" in printed


@pytest.mark.parametrize("size", ["480", "0x5", "99999x99999"])
def test_bench_rejects_invalid_size(run_cli, size):
    status, printed = run_cli(bench.main, "--size", size)
    assert status == 1 and "--size is" in printed
