# Any target works in a fresh clone. All but those for GPUs set up what they need in a virtual environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0

BIN := $(VENV)/bin
SOURCES := $(shell find jit ir executors -type f -not -path '*/__pycache__/*' | LC_ALL=C sort)

.PHONY: gpu test-null-gpu test-integration latest-environment
.PHONY: test test-memory fuzz test-nvfuser nvfuser-environment test-gpu bench-gpu report-gpu checkout demo bench engines always

test: $(VENV)/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p sferic
	$(BIN)/pytest -n 2 $(ARGS)

# These two build the C kernels with AddressSanitizer and UBSan.
SEEDS ?= 0:5000
WORKERS ?= $(shell getconf _NPROCESSORS_ONLN)

fuzz: $(VENV)/has-dev
	$(BIN)/python tools/sanitized.py tools/fuzz.py --crossed --seeds $(SEEDS) --workers $(WORKERS) $(ARGS)

test-memory: $(VENV)/has-dev
	$(BIN)/python tools/sanitized.py -m pytest -n 2 tests/executors -k 'not triton and not clang' $(ARGS)

demo: $(VENV)/has-demo
	@$(BIN)/python tools/demo.py $(if $(value PROMPT),-- "$$PROMPT")

bench: $(VENV)/has-bench
	$(BIN)/python tools/bench.py $(ARGS)

# Installs ONNX Runtime and OpenVINO, and builds llama.cpp for this processor. `make bench` then measures them too.
engines: export CMAKE_ARGS = -DGGML_NATIVE=ON -DLLAVA_BUILD=OFF
engines: export PIP_NO_BINARY = llama-cpp-python
engines: $(VENV)/has-engines

# Torch goes first and alone, so that no extra chooses its version.
$(VENV)/has-torch:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet '$(TORCH)'
	@touch $@

# A strict editable install, which mypy needs, links each file. It is redone when the list of files changes.
$(VENV)/sources: always | $(VENV)/has-torch
	@echo '$(SOURCES)' | cmp -s - $@ && test -d build/__editable__.sferic-* || echo '$(SOURCES)' > $@

$(VENV)/has-dev $(VENV)/has-demo $(VENV)/has-bench $(VENV)/has-engines: $(VENV)/has-%: pyproject.toml $(VENV)/sources
	$(BIN)/python -m pip install --quiet --editable '.[$*]' --config-settings editable_mode=strict
	@touch $@

# The newest torch, with the libraries that people train and serve with.
LATEST_VENV ?= .venv-latest

test-integration: latest-environment
	HF_HUB_OFFLINE=1 $(LATEST_VENV)/bin/pytest tests/integration $(ARGS)

# Torch's real CUDA code, on a GPU that computes nothing.
test-null-gpu: latest-environment
	$(LATEST_VENV)/bin/python tools/null_gpu.py pytest tests/null_gpu $(QUICK_GPU_TESTS) \
		-k 'not (workloads and (float32 or backward)) and not test_a_transformers_model_and and not benchmark_runs' $(ARGS)

latest-environment: $(LATEST_VENV)/has-integration

$(LATEST_VENV)/has-integration: pyproject.toml
	$(PYTHON) -m venv $(LATEST_VENV)
	$(LATEST_VENV)/bin/python -m pip install --quiet --no-compile torch==2.14.1 torchvision==0.29.1 \
		--editable '.[integration]'
	@touch $@

# nvFuser's wheels need Python 3.12 and torch 2.10, so its tests have an environment of their own (7 GB).
NVFUSER_VENV ?= .venv-nvfuser
PYTHON312 ?= $(shell for p in python3.12 $$(pyenv root 2>/dev/null)/versions/3.12*/bin/python \
	$$(uv python find 3.12 2>/dev/null); do $$p -c '' 2>/dev/null && echo $$p && break; done)
NVFUSER_PIP := $(NVFUSER_VENV)/bin/python -m pip install --quiet --no-compile

# With a GPU the first command runs the kernels. The second needs none.
test-nvfuser: nvfuser-environment $(NVFUSER_VENV)/mock_h100.so
	$(NVFUSER_VENV)/bin/pytest tests/nvfuser/test_nvfuser_on_gpu.py
	LD_PRELOAD='$(abspath $(NVFUSER_VENV))/mock_h100.so' $(NVFUSER_VENV)/bin/pytest -n 2 tests/nvfuser $(ARGS)

nvfuser-environment: $(NVFUSER_VENV)/has-nvfuser

$(NVFUSER_VENV)/has-nvfuser: pyproject.toml
	@test -n '$(PYTHON312)' || { echo 'nvFuser needs Python 3.12: install it, or set PYTHON312.' >&2; exit 1; }
	$(PYTHON312) -m venv $(NVFUSER_VENV)
	$(NVFUSER_PIP) --no-deps nvfuser-cu128-torch210==0.2.36.dev20260301
	$(NVFUSER_PIP) torch==2.10.0 numpy pytest pytest-xdist --editable .
	@touch $@

$(NVFUSER_VENV)/mock_h100.so: tests/nvfuser/mock_h100.cpp | $(NVFUSER_VENV)/has-nvfuser
	$(CXX) -std=c++17 -shared -fPIC -o $@ $< -Itests/nvfuser/include \
		-I$(NVFUSER_VENV)/lib/python3.12/site-packages/nvidia/cuda_runtime/include

# These install nothing, and work offline: they run the checkout with the packages that $(PYTHON) has.
# DEVICE=cpu rehearses them without a GPU, at small sizes.
DEVICE ?= cuda
CHECKOUT_PYTHON := PYTHONPATH="$(CURDIR)/build/checkout$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONUNBUFFERED=1 $(PYTHON)
GPU_TESTS := tests/gpu tests/executors/test_fusion.py tests/executors/test_sweeps.py \
	tests/nvfuser/test_nvfuser_on_gpu.py
GPU_WORKERS ?= $(shell $(PYTHON) -c 'import os, xdist; print("-n", min(8, os.cpu_count()))' 2>/dev/null)

# For a short time on a GPU. A part goes on after one that has failed, and is stopped within 8 minutes.
RESULTS ?= build/gpu
PART_SECONDS ?= 460
QUICK_GPU_TESTS := tests/gpu/test_against_eager.py tests/gpu/test_cuda_graphs.py
part = { timeout -s INT -k 15 $(PART_SECONDS) $(MAKE) --no-print-directory $(2); echo "exit status $$?"; } 2>&1 \
	| tee $(RESULTS)/$(1).txt

gpu:
	@mkdir -p $(RESULTS)
	@$(call part,1-values,test-gpu GPU_TESTS='$(QUICK_GPU_TESTS)' ARGS=-v)
	@$(call part,2-benchmark,bench-gpu ARGS=)
	@$(call part,3-other-tests,test-gpu ARGS='-v $(QUICK_GPU_TESTS:%=--ignore=%)')
	@! grep -L '^exit status 0$$' $(RESULTS)/[123]-*.txt | sed 's/^/Failed or unfinished: /' | grep .

test-gpu: checkout
	@test $(DEVICE) = cpu || $(PYTHON) -c 'import sys, torch; \
		sys.exit(None if torch.cuda.is_available() else "torch finds no GPU; DEVICE=cpu rehearses without one")'
	$(if $(filter cpu,$(DEVICE)),CUDA_VISIBLE_DEVICES=) $(CHECKOUT_PYTHON) -m pytest $(GPU_WORKERS) $(GPU_TESTS) \
		-k '(gpu or triton-$(DEVICE)) and not compiled_kernels' $(ARGS)

bench-gpu: checkout
	$(CHECKOUT_PYTHON) tools/gpu_bench.py --device $(DEVICE) $(ARGS)

report-gpu: checkout
	$(CHECKOUT_PYTHON) tools/gpu_report.py $(ARGS)

checkout:
	@rm -rf build/checkout && mkdir -p build/checkout/sferic
	@cd build/checkout/sferic && ln -s ../../../jit/* ../../../ir ../../../executors .
