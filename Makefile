# Each target sets up what it needs in .venv.
PYTHON ?= python$(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test test-install test-versions lint sanitize benchmark

demo: $(VENV)/installed
	"$(BIN)/python" examples/demo.py

test: $(VENV)/installed
	"$(BIN)/python" -m pytest -q -n auto --maxprocesses 8

test-install: $(VENV)/installed
	"$(BIN)/python" -m pytest -q -m install

# The oldest releases of torch and transformers that are allowed. `test` takes the newest.
test-versions:
	$(MAKE) test VENV="$(VENV)/oldest" PINS="'torch==2.11.*' 'transformers==5.17.*'"

lint: $(VENV)/installed
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/clang-format" --dry-run --Werror csrc/*.cuh tests/*.cpp

# Without PyTorch's cache each tensor has its own bounds. cuda-bindings probes the driver with failing calls.
SANITIZER = PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no \
	--kernel-name kns=encfuse
sanitize: $(VENV)/installed
	$(SANITIZER) --tool memcheck "$(BIN)/python" tests/sanitize.py
	$(SANITIZER) --tool racecheck "$(BIN)/python" tests/sanitize.py --few
	$(SANITIZER) --tool synccheck "$(BIN)/python" tests/sanitize.py --few

benchmark: $(VENV)/installed
	"$(BIN)/python" -m benchmarks.run

$(VENV)/installed: pyproject.toml .python-version
	$(PYTHON) -m venv "$(VENV)"
	"$(BIN)/pip" install --quiet --editable ".[compiler,test,lint]" $(PINS)
	touch "$@"
