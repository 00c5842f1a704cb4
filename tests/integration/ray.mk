# Ray, in an environment that holds only what it adds to .venv.
RAY_VENV := .venv-ray
RAY_VERSION := 2.61.0

.PHONY: venv-ray test-ray test-gateway-vllm

venv-ray: venv $(RAY_VENV)/.installed

$(RAY_VENV)/.installed: tests/integration/ray.mk constraints.txt | venv
	$(BIN)/python -m venv --clear --without-pip $(RAY_VENV)
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$($(RAY_VENV)/bin/python $(SITE_PACKAGES))/venv.pth"
	$(RAY_VENV)/bin/python -m pip install --quiet --constraint constraints.txt 'ray[serve]==$(RAY_VERSION)'
	touch $@

# Ray and vLLM listen on every interface and call other hosts, so they get only loopback.
OFFLINE := unshare --map-root-user --net sh -c 'ip link set lo up && exec "$$@"' sh

test-ray: venv-ray
	$(BIN)/python -c 'from tests.checkpoints import smollm2; smollm2()'
	$(OFFLINE) $(RAY_VENV)/bin/python -m pytest tests/integration/test_ray.py

# With the older FastAPI that vLLM and vllm-ascend hold an environment to.
test-gateway-vllm: venv-vllm
	$(OFFLINE) $(VLLM_VENV)/bin/python -m pytest tests/stepring/gateway/test_api.py tests/integration/test_gateway_bench.py
