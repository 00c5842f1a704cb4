# Real vllm-ascend and torch_npu, without CANN. This environment holds little more, and takes
# the rest from .venv-vllm, where vllm-ascend would claim vLLM's platform.
ASCEND_VENV := .venv-ascend
SITE_PACKAGES := -c 'import site; print(site.getsitepackages()[0])'

.PHONY: venv-ascend test-ascend

venv-ascend: venv-vllm $(ASCEND_VENV)/.installed

$(ASCEND_VENV)/.installed: tests/integration/ascend/requirements.txt | venv-vllm
	$(VLLM_VENV)/bin/python -m venv --clear --without-pip $(ASCEND_VENV)
	$(VLLM_UV) install --quiet --python $(ASCEND_VENV) --compile-bytecode --no-deps --requirements $<
	echo "import site; site.addsitedir('$$($(VLLM_VENV)/bin/python $(SITE_PACKAGES))')" \
		> "$$($(ASCEND_VENV)/bin/python $(SITE_PACKAGES))/vllm-venv.pth"
	touch $@

ASCEND_PYTEST := TORCH_DEVICE_BACKEND_AUTOLOAD=0 $(ASCEND_VENV)/bin/python -m pytest

# The double changes torch for good, so these tests get a process of their own.
test-ascend: venv venv-ascend
	$(ASCEND_PYTEST) tests/integration/ascend
	HOME=$(abspath $(ASCEND_VENV))/home PYTHONPATH=$(abspath tests/integration/ascend/double) \
		$(ASCEND_PYTEST) tests/conformance --backend vllm --device npu -k llama
	HOME=$(abspath $(ASCEND_VENV))/home PYTHONPATH=$(abspath tests/integration/ascend/double) \
		$(ASCEND_PYTEST) tests/conformance --backend torch --device npu -k 'llama or shrinking'
	$(VLLM_VENV)/bin/python -m pytest tests/integration/test_install_beside_vllm.py
