"""What `auto` selects on the CPU."""

import numpy as np
import pytest

from engines.backends.openvino import OpenVinoBackend
from engines.backends.winograd.backend import WinogradBackend
from engines.cpu import host
from sdk import BackendError, Upscaler


def get_selection(upscaler):
    return upscaler.info.backend, upscaler.info.precision


@pytest.fixture
def set_cpu(monkeypatch):
    def set_cpu(*, has_fast_integer_product=True, has_matrix_unit=False):
        monkeypatch.setattr(host, "has_fast_integer_product", lambda: has_fast_integer_product)
        monkeypatch.setattr(host, "has_matrix_unit", lambda: has_matrix_unit)

    set_cpu()
    return set_cpu


@pytest.mark.parametrize(("has_fast_integer_product", "precision"), [(True, "int8"), (False, "fp32")])
def test_auto_selects_int8_only_where_it_is_faster(set_cpu, has_fast_integer_product, precision):
    set_cpu(has_fast_integer_product=has_fast_integer_product)
    assert get_selection(Upscaler("fast_x4", device="cpu")) == ("winograd", precision)


@pytest.mark.parametrize(("has_matrix_unit", "backend"), [(False, "winograd"), (True, "openvino")])
def test_auto_selects_winograd_fp32_for_16_bit_input(set_cpu, monkeypatch, sample_image, has_matrix_unit, backend):
    set_cpu(has_matrix_unit=has_matrix_unit)
    monkeypatch.setattr(OpenVinoBackend, "supports_precision", lambda backend, precision: True)
    upscaler = Upscaler("fast_x4", device="cpu")
    assert get_selection(upscaler) == (backend, "int8")
    upscaler.run(sample_image * np.uint16(257))
    assert get_selection(upscaler) == ("winograd", "fp32")


def test_auto_leaves_a_graph_that_gains_nothing_to_openvino(set_cpu, tiny_model_path, monkeypatch):
    monkeypatch.setattr(WinogradBackend, "supports_program", lambda backend, program, precision: False)
    assert Upscaler(tiny_model_path, device="cpu").info.backend == "openvino"
    assert Upscaler(tiny_model_path, backend="winograd").info.backend == "winograd"


def test_auto_keeps_winograd_for_a_precision_that_openvino_lacks(set_cpu, monkeypatch):
    monkeypatch.setattr(WinogradBackend, "supports_program", lambda backend, program, precision: False)
    monkeypatch.setattr(OpenVinoBackend, "supports_precision", lambda backend, precision: precision == "fp32")
    assert get_selection(Upscaler("fast_x4", device="cpu", precision="int8")) == ("winograd", "int8")


def test_build_failure_falls_back_unless_the_backend_is_named(set_cpu, tiny_model_path, sample_image, monkeypatch):
    automatic, named = Upscaler(tiny_model_path, device="cpu"), Upscaler(tiny_model_path, backend="winograd")

    def fail(backend, program, precision):
        raise BackendError("simulated failure")

    monkeypatch.setattr(WinogradBackend, "build_engine", fail)
    automatic.run(sample_image[..., 0])
    assert automatic.info.backend == Upscaler(tiny_model_path, device="cpu").info.backend == "openvino"
    automatic.run(sample_image)
    assert automatic.info.backend == "winograd"
    with pytest.raises(BackendError, match="simulated failure"):
        named.run(sample_image[..., 0])


def test_named_winograd_refuses_bf16():
    with pytest.raises(BackendError, match=r"winograd on cpu does not compute in bf16 here\. Use one of: fp32, int8"):
        Upscaler("fast_x4", backend="winograd", precision="bf16")
