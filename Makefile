# Each target sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin
EXTRAS := .venv/has-cuda,photos,viewer,webgpu,ziglang
NATIVE = $(shell find src tests -name '*.c' -o -name '*.h' -o -name '*.cu' -o -name '*.cpp')

.PHONY: demo test test-ray test-slow lint format bench
.PRECIOUS: .venv/has-%

demo: .venv/has-$(if $(shell command -v nvidia-smi),cuda,base)
	$(BIN)/fucina run HuggingFaceTB/SmolLM2-135M-Instruct "What is the capital of France?"

test: $(EXTRAS) .venv/has-test
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal

# Ray gives up if it starts beside other tests on two cores, so these run one at a time.
test-ray: .venv/has-test .venv/has-ray
	$(BIN)/pytest -m slow tests/cluster tests/llm/server/replicas tests/splat/sweep

# Larger real models, Ray, and comparisons with llama.cpp, which takes minutes to build.
test-slow: $(EXTRAS) .venv/has-test .venv/has-peer .venv/has-ray
	$(BIN)/pytest -m slow

lint: $(EXTRAS) .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(NATIVE)
	$(BIN)/lint-imports

format: .venv/has-lint
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

bench: .venv/has-peer
	$(BIN)/python benchmarks/llm_cpu.py

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".$(if $(filter base,$*),,[$*])"
	@touch $@
