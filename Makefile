PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

ifndef MODEL
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
REVISION ?= 12fd25f77366fa6b3b4b768ec3050bf629380bac
endif
PROMPT ?= What is a ring buffer? Answer in two sentences.
DEVICE ?= cpu
BACKEND ?= $(if $(filter cpu,$(DEVICE)),torch,vllm)
FAULTS ?= 200
SEED ?= 1
export MODEL REVISION PROMPT
NATIVE := $(foreach folder,shm workers/kernels,$(wildcard $(folder)/*.[ch] $(folder)/build.py))

.PHONY: venv run test test-device lint proto

venv: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install --constraint constraints.txt --editable '.[gateway]' --group dev
	touch $@

run: venv
	@PATH="$(abspath $(BIN)):$$PATH" examples/first_run.sh

# More processes than two cores, since many tests wait out a timeout.
test: venv
	$(BIN)/pytest --numprocesses 4 --dist loadgroup --no-loadscope-reorder

# With the Python on PATH, since that is where a device's own torch is. It builds nothing.
test-device:
	$(PYTHON) -m pytest tests/conformance --device $(DEVICE) --backend $(BACKEND)

lint: venv
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# protobuf and grpcio refuse stubs from a newer release than their own, so the stubs come from the
# oldest release that pyproject.toml allows.
PROTOC := PATH="$(CURDIR)/.venv-proto/bin:$$PATH" python -m grpc_tools.protoc -Iproto

.venv-proto/.installed:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install --quiet grpcio-tools==1.71.0 mypy-protobuf==3.6.0
	touch $@

proto: .venv-proto/.installed
	$(PROTOC) --python_out=. --mypy_out=quiet:. proto/stepring/v1/*.proto
	$(PROTOC) --grpc_python_out=. --mypy_grpc_out=quiet:. $$(grep -l ^service proto/stepring/v1/*)

include tests/integration/environments.mk tests/integration/suites.mk tests/chaos/chaos.mk \
	benchmarks/peers.mk
