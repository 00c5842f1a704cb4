# The tests that `make test` leaves out. Most keep only one core busy, so they run two at a time.
VLLM_SUITES := test-vllm-layouts test-vllm-recovery test-vllm-in-process test-vllm-images
ASCEND_SUITES := test-ascend-internals test-ascend-conformance
# The longest come first, so that both cores finish together.
SUITES := test-ascend-internals test-vllm-layouts test-vllm-recovery test-ray test-install \
	test-ascend-conformance test-vllm-plugin test-queued test-gateway-vllm test-vllm-in-process \
	test-vllm-images test-deploy test-upgrade test-granite test-clients
JOBS ?= 2
TOGETHER := --jobs $(JOBS) --output-sync --keep-going --no-print-directory

.PHONY: test-integration test-vllm test-ascend test-queued-all $(SUITES)

# A build rewrites the C extensions, so none may start once a test runs.
test-integration: environments
	$(MAKE) $(TOGETHER) $(SUITES)

test-vllm: venv-vllm
	$(MAKE) $(TOGETHER) $(VLLM_SUITES)

test-ascend: venv-ascend
	$(MAKE) $(TOGETHER) $(ASCEND_SUITES)

HERE := tests/integration
# Ray and vLLM listen on every interface and call other hosts, so they get only loopback.
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh
VLLM_PYTEST := ZYGOTE_PRELOAD=tests.integration.vllm_preload $(VLLM_VENV)/bin/python -m pytest
ASCEND_PYTEST := ZYGOTE_PRELOAD=tests.integration.vllm_preload TORCH_DEVICE_BACKEND_AUTOLOAD=0 \
	$(ASCEND_VENV)/bin/python -m pytest
NPU_DOUBLE := HOME=$(abspath $(ASCEND_VENV))/home PYTHONPATH=$(abspath $(HERE)/ascend/double)

test-install: venv
	$(BIN)/pytest $(HERE)/test_install.py

test-deploy: venv venv-vllm
	$(BIN)/pytest $(HERE)/deploy

test-upgrade: venv
	$(BIN)/pytest $(HERE)/test_upgrade.py

test-granite: venv
	$(BIN)/pytest $(HERE)/test_granite.py

test-ray: venv-ray
	$(BIN)/python -c 'from tests.checkpoints import smollm2; smollm2()'
	$(OFFLINE) $(RAY_VENV)/bin/python -m pytest $(HERE)/test_ray.py

test-clients: venv-clients
	$(BIN)/python -c 'from tests.checkpoints import smollm2; smollm2()'
	$(OFFLINE) $(CLIENTS_VENV)/bin/python -m pytest $(HERE)/clients

# The first two share out the conformance suite's models: one runs with overlap, and one without.
test-vllm-layouts: venv-vllm
	$(VLLM_PYTEST) tests/conformance --backend vllm --overlap -k 'not (conformance and qwen2)' \
		$(HERE)/test_vllm_features.py $(HERE)/test_vllm_daemon.py
	$(VLLM_PYTEST) $(HERE)/test_vllm_pipeline.py $(HERE)/test_vllm_deepseek.py \
		$(HERE)/test_vllm_kv_axes.py

test-vllm-recovery: venv-vllm
	$(VLLM_PYTEST) tests/conformance --backend vllm -k 'qwen2 or not conformance' \
		$(HERE)/test_vllm_lora.py $(HERE)/test_vllm_recovery.py $(HERE)/test_vllm_model_files.py

test-vllm-in-process: venv-vllm
	$(VLLM_PYTEST) $(HERE)/test_vllm_backend.py $(HERE)/test_vllm_lora_metadata.py \
		tests/workers/resolver $(HERE)/test_vllm_device_guards.py
	$(VLLM_PYTEST) $(HERE)/test_vllm_check.py $(HERE)/test_vllm_quantized.py \
		$(HERE)/test_vllm_weights.py $(HERE)/test_vllm_kept.py
	$(VLLM_PYTEST) $(HERE)/test_triton_sampler.py

test-vllm-images: venv-vllm
	$(VLLM_VENV)/bin/python -c 'from tests.checkpoints import smolvlm; smolvlm()'
	$(OFFLINE) env $(VLLM_PYTEST) $(HERE)/test_vllm_images.py

test-vllm-plugin: venv-vllm
	$(VLLM_PYTEST) $(HERE)/test_vllm_non_finite.py $(HERE)/test_vllm_speculation.py \
		$(HERE)/test_vllm_hybrid.py $(HERE)/vllm_plugin

# With the older FastAPI that vLLM and vllm-ascend hold an environment to.
test-gateway-vllm: venv-vllm
	$(OFFLINE) $(VLLM_VENV)/bin/python -m pytest tests/stepring/gateway/test_api.py \
		$(HERE)/test_gateway_bench.py $(HERE)/test_gateway_metrics.py
	$(OFFLINE) env $(VLLM_PYTEST) tests/stepring/gateway/test_agents.py \
		$(HERE)/test_gateway_moves.py --backend vllm --overlap

# The double changes torch for good, so these tests get a process of their own.
test-ascend-internals: venv-ascend
	$(ASCEND_PYTEST) $(HERE)/ascend

test-ascend-conformance: venv-ascend
	$(NPU_DOUBLE) $(ASCEND_PYTEST) tests/conformance --backend vllm --device npu -k llama
	$(NPU_DOUBLE) $(ASCEND_PYTEST) tests/conformance --backend torch --device npu -k 'llama or shrinking'
	$(NPU_DOUBLE) $(ASCEND_PYTEST) $(HERE)/vllm_plugin/test_contract.py \
		$(HERE)/vllm_plugin/test_recovery.py -k 'contract or at_random'
	$(VLLM_PYTEST) $(HERE)/test_install_beside_vllm.py

# The GPU double of tests/queued, whose work finishes later, and overlap forced on for the cpu.
test-queued: venv
	$(BIN)/pytest tests/conformance --queued -k mistral
	$(BIN)/pytest $(HERE)/test_queued_speculation.py
	$(BIN)/python -m tests.chaos --queued --seed $(SEED) --faults 24 --layout dp-ep

test-queued-all: venv-vllm
	$(BIN)/pytest tests/conformance --queued
	$(BIN)/pytest tests/conformance --overlap
	$(VLLM_PYTEST) tests/conformance --backend vllm --overlap
	$(BIN)/python -m tests.chaos --queued --seed $(SEED) --faults $(FAULTS)
