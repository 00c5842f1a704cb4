# `make bench`, and the environment that holds llama.cpp and matplotlib.
BENCH_VENV := .venv-bench
BENCH_OUTPUT ?= build/bench
LLAMA_CMAKE := -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF \
	-DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/benchmarks/llama_library_only.cmake

.PHONY: bench venv-bench

bench: venv venv-vllm venv-bench
	$(BIN)/python -m benchmarks --output $(BENCH_OUTPUT) $(if $(ROUNDS),--rounds $(ROUNDS)) $(ONLY)

venv-bench: $(BENCH_VENV)/.installed

# llama.cpp is compiled for this CPU, from the source that comes with its Python bindings. The
# builds on conda-forge use no AVX, and would be an unfairly slow peer.
$(BENCH_VENV)/.installed: benchmarks/requirements.txt
	@command -v $(CXX) > /dev/null || \
		{ echo "make bench compiles llama.cpp, and found no $(CXX); install a C++ compiler" >&2; exit 1; }
	$(PYTHON) -m venv $(BENCH_VENV)
	@echo "Compiling llama.cpp, which takes a few minutes"
	CMAKE_ARGS="$(LLAMA_CMAKE)" $(BENCH_VENV)/bin/pip install --quiet --no-cache-dir \
		--no-binary llama-cpp-python --requirement $<
	touch $@
