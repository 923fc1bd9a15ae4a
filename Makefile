# The version in .python-version, since not every dependency has a build for a newer default.
VENV_PYTHON := $(or $(PYTHON),python$(shell cat .python-version))
GPU_PYTHON := $(or $(PYTHON),python3)
BIN := .venv/bin
INSTALL = $(BIN)/pip install --quiet --disable-pip-version-check --editable

.PHONY: demo test test-slow test-gpu lint

demo: .venv/base.installed
	$(BIN)/sr-upscale sdk/conversion/sample_images/dog.png -o out/dog_x4.png

test: .venv/dev.installed
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: .venv/dev.installed
	$(BIN)/pytest -q -m slow

# Uses the default Python, with its own CUDA libraries. It installs nothing.
test-gpu:
	SR_SDK_REQUIRE_GPU=1 $(GPU_PYTHON) -m pytest -q -m cuda tests/engines tests/trainers
	$(GPU_PYTHON) -m benchmarks.gpu
	$(GPU_PYTHON) -m benchmarks.training

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(VENV_PYTHON) -m venv .venv

.venv/base.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) .
	touch $@

.venv/dev.installed: pyproject.toml | $(BIN)/pip
	$(INSTALL) ".[dev]"
	touch $@ .venv/base.installed
