# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test lint benchmark

demo: $(VENV)/installed
	"$(BIN)/python" examples/demo.py

test: $(VENV)/installed
	"$(BIN)/python" -m pytest -q -n auto --maxprocesses 8

lint: $(VENV)/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/clang-format" --dry-run --Werror csrc/*.cuh

benchmark: $(VENV)/installed
	"$(BIN)/python" -m benchmarks.run

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet --editable ".[compiler,test,lint]"
	touch "$@"
