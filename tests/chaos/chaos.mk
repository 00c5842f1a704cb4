# Three of the nine layouts are on the vllm backend.
VLLM_FAULTS ?= $(shell expr $(FAULTS) / 3)
TORCH_FAULTS ?= $(shell expr $(FAULTS) - $(VLLM_FAULTS))
CHAOS := -m tests.chaos --seed $(SEED)

.PHONY: chaos chaos-short chaos-torch chaos-vllm

# Side by side, since much of either is waiting out a timeout.
chaos: venv venv-vllm
	$(MAKE) --jobs 2 --keep-going --no-print-directory chaos-torch chaos-vllm

# Just enough for every kind to come once on each backend.
chaos-short:
	$(MAKE) chaos TORCH_FAULTS=30 VLLM_FAULTS=24

chaos-torch: venv
	$(BIN)/python $(CHAOS) --faults $(TORCH_FAULTS)

chaos-vllm: venv-vllm
	$(VLLM_VENV)/bin/python $(CHAOS) --backend vllm --faults $(VLLM_FAULTS)
