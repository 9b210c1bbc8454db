PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# Compiling the modules that are imported, as they are, is much quicker than compiling all that are installed.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint

demo: $(VENV)/.demo
	$(BIN)/python -m shark.examples.shark_inference.minilm_tf --device=cpu --model_config_path=tuned_configs/minilm_cpu_config.json

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal -q

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict shark
	$(BIN)/lint-imports --no-cache --no-logo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile -e ".[tf,examples]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile torch==2.13.0 -e ".[dev]"
	touch $@
