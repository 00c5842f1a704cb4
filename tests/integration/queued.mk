# The GPU double of tests/queued, whose work finishes later, and overlap forced on for the cpu.
.PHONY: test-queued test-queued-all

test-queued: venv
	$(BIN)/pytest tests/conformance --queued -k mistral
	$(BIN)/python -m tests.chaos --queued --seed $(SEED) --faults 24 --layout dp-ep

test-queued-all: venv venv-vllm
	$(BIN)/pytest tests/conformance --queued
	$(BIN)/pytest tests/conformance --overlap
	$(VLLM_VENV)/bin/python -m pytest tests/conformance --backend vllm --overlap
	$(BIN)/python -m tests.chaos --queued --seed $(SEED) --faults $(FAULTS)
