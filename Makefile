PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNELS := $(wildcard backends/cpu/kernels/*) backends/cpu/compile_kernels.py
SANITIZED := outputs/sanitized
ARM := outputs/arm
ARM_CC ?= aarch64-linux-gnu-gcc
WARNINGS := -Wall -Wextra -Werror
LLAMA_CPP ?= $(CURDIR)/.llama.cpp
OLLAMA ?= $(CURDIR)/.ollama
RUNTIMES ?= mlx vllm executorch
TESTS ?= not runtimes

export PATH := $(PATH):$(LLAMA_CPP)/bin:$(OLLAMA)/bin
# The installs compile nothing, so each module must be cached at its first import. Many tests start a process.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run resolve test test-avx2 test-arm runtimes llama.cpp ollama conformance families hardware sanitize lint

# Pass options as in: make run ARGS="--overwrite quant.scheme=w4a16"
run: $(VENV)/.installed
	$(BIN)/hwqat run qat $(ARGS)

resolve: $(VENV)/.installed-dev
	PATH="$(abspath $(BIN)):$$PATH" .ci/resolve

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal -m "$(TESTS)" $(ARGS)

# The tests whose arithmetic depends on the instruction set, with torch, its libraries and our kernels held
# to what most laptops have.
test-avx2:
	ATEN_CPU_CAPABILITY=avx2 ONEDNN_MAX_CPU_ISA=AVX2 MKL_ENABLE_INSTRUCTIONS=AVX2 HWQAT_CPU_ISA=avx2 \
		$(MAKE) test TESTS=arithmetic

# The kernels' tests on the Arm builds, under qemu. On Debian: apt install gcc-aarch64-linux-gnu qemu-user
test-arm: $(VENV)/.installed-dev $(ARM)/runner
	HWQAT_ARM_KERNELS=$(ARM) OMP_NUM_THREADS=1 \
		$(BIN)/pytest -q -k "portable or dotprod or i8mm" tests/unit/test_cpu_*.py $(ARGS)

$(ARM)/runner: $(KERNELS) tests/emulation/runner.c
	mkdir -p $(ARM)
	CC="$(ARM_CC)" $(PYTHON) backends/cpu/compile_kernels.py $(ARM) $(WARNINGS)
	$(ARM_CC) -O2 $(WARNINGS) tests/emulation/runner.c -ldl -pthread -o $@

# Every target's files, in their own runtimes. For fewer: make runtimes RUNTIMES=mlx
runtimes: llama.cpp ollama $(RUNTIMES:%=$(VENV)/.runtime-%)
	HWQAT_VLLM_PINS=$(abspath $(VENV))/vllm-pins $(MAKE) test TESTS=runtimes ARGS="$(ARGS)"

llama.cpp: $(LLAMA_CPP)/bin/llama-server

$(LLAMA_CPP)/bin/llama-server:
	micromamba create --quiet --yes --prefix $(LLAMA_CPP) --channel conda-forge 'llama.cpp=9222=cpu*'

ollama: $(OLLAMA)/bin/ollama

$(OLLAMA)/bin/ollama:
	micromamba create --quiet --yes --prefix $(OLLAMA) --channel conda-forge 'ollama=0.24.0=cpu*'

conformance: $(VENV)/.installed-dev
	$(BIN)/hwqat backends check cpu --simulate cuda --simulate xpu --simulate npu --simulate mps \
		--json outputs/conformance.json --junit outputs/conformance.xml --html outputs/conformance.html $(ARGS)

# Every model type of transformers, into docs/families.md. To try a few: make families ARGS="lfm2 llava"
families: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/python docs/make_families.py $(ARGS)

# One page on the best device here. For others: make hardware ARGS="cpu --simulate npu"
hardware: $(VENV)/.installed-dev
	$(BIN)/python benchmarks/hardware.py $(ARGS)

# Python is not built with the sanitizers, so their library is preloaded. It needs libstdc++ at once, to
# follow torch's exceptions.
sanitize: $(VENV)/.installed-dev $(SANITIZED)/.built
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 HWQAT_SANITIZED_KERNELS=$(SANITIZED) OMP_NUM_THREADS=1 \
		$(BIN)/pytest -q --capture=sys -k "portable or avx" tests/unit/test_cpu_*kernels.py $(ARGS)

$(SANITIZED)/.built: $(KERNELS) tests/emulation/vpdpbusd.h
	mkdir -p $(SANITIZED)
	CC="$(CC)" $(PYTHON) backends/cpu/compile_kernels.py $(SANITIZED) \
		$(if $(filter x86_64,$(shell uname -m)),-mno-avxvnni -include tests/emulation/vpdpbusd.h) \
		-O1 -g1 $(WARNINGS) -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
	touch $@

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without their dependencies, which would replace torch and transformers.
$(VENV)/.runtime-%: runtimes/%.txt | $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-compile --no-deps --requirement $<
	touch $@

$(VENV)/.runtime-vllm: $(VENV)/vllm-pins

$(VENV)/vllm-pins: runtimes/vllm-pins.txt | $(VENV)/.installed-dev
	$(BIN)/pip install --quiet --no-compile --no-deps --upgrade --target $@ --requirement $<
	touch $@

$(VENV)/.installed: pyproject.toml constraints.txt $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt $(KERNELS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/.installed
