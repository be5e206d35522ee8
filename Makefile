# Every target sets up its own virtual environment first. PYTHON picks the interpreter (3.10 or later).
PYTHON ?= python3
VENV ?= .venv
TORCH ?= 2.13.0
VENV_CUDA ?= .venv-cuda
TORCH_CUDA ?= 2.14.1
DEMO ?= runs/demo

# DeepSpeed looks for ninja on the PATH.
export PATH := $(abspath $(VENV))/bin:$(PATH)
# Hundreds of test processes import the same sources.
unexport PYTHONDONTWRITEBYTECODE
PIP := $(VENV)/bin/python -m pip install --disable-pip-version-check
CPU_INDEX := --extra-index-url https://download.pytorch.org/whl/cpu

.PHONY: demo test test-vendors test-sim-cuda test-sim-npu lint docs install
.DELETE_ON_ERROR:

demo: $(VENV)/.installed $(DEMO).txt
	$(VENV)/bin/accel train --data $(DEMO).txt --tokenizer chars --split 95 5 0 --seq-len 64 --batch 16 \
		--steps 1000 --lr 3e-3 --min-lr 1e-4 --warmup 50 --schedule cosine --betas 0.9 0.99 --clip 1 \
		--out $(DEMO) --resume
	$(VENV)/bin/accel generate --from $(DEMO) --prompt 'The "for" statement' --max-tokens 400 --temperature 0.6

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(VENV)/bin/python -m pytest --numprocesses 2 --dist loadfile $(PYTEST_ARGS)

# The matrices over NVIDIA's and Huawei's own software, side by side. It needs Linux, g++ and 7 GB of disk.
test-vendors: $(VENV)/.installed-dev $(VENV_CUDA)/.installed-dev
	OMP_NUM_THREADS=1 $(MAKE) --jobs 2 --keep-going --output-sync test-sim-cuda test-sim-npu

test-sim-cuda: $(VENV_CUDA)/.installed-dev
	$(call test_on,sim-cuda,$(VENV_CUDA))

test-sim-npu: $(VENV)/.installed-dev
	$(call test_on,sim-npu,$(VENV))

# A simulator, and the environment to run it in. Without the variable, sim-npu cannot fall back to its stand-in.
define test_on
$(2)/bin/accel setup $(1)
env -u ACCEL_SIM_STAND_IN $(2)/bin/python -m pytest --accel-backends $(1) -k '$(1) or simulators' $(PYTEST_ARGS)
endef

lint: $(VENV)/.installed-dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

docs: $(VENV)/.installed-dev
	$(VENV)/bin/mkdocs build --strict

install: $(VENV)/.installed

# Python's own language reference: text that needs no download.
$(DEMO).txt: | $(VENV)/.installed
	mkdir -p $(dir $@)
	$(VENV)/bin/python -X utf8 -c 'from pydoc_data.topics import topics; print(*topics.values())' > $@

# On Linux, PyPI's torch is the CUDA build, of several gigabytes. A machine with no NVIDIA GPU gets the CPU
# build: from pip's own sources if they have it, else from PyTorch's index. Failing both, PyPI's runs too.
$(VENV)/.torch:
	$(PYTHON) -c 'import sys; sys.version_info >= (3, 10) or sys.exit("accel needs Python 3.10 or later. Try: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@echo "Installing torch. This can take a few minutes."
	@if npu-smi info >/dev/null 2>&1; then \
		$(PIP) $(CPU_INDEX) 'torch-npu>=2.7.1'; \
	elif nvidia-smi -L >/dev/null 2>&1; then \
		$(PIP) torch==$(TORCH); \
	else \
		$(PIP) -q torch==$(TORCH)+cpu 2>/dev/null \
		|| $(PIP) -q --retries 1 $(CPU_INDEX) torch==$(TORCH)+cpu 2>/dev/null \
		|| $(PIP) torch==$(TORCH); \
	fi
	touch $@

$(VENV)/.installed: setup.py | $(VENV)/.torch
	$(PIP) -q -e .
	touch $@

$(VENV)/.installed-dev: setup.py | $(VENV)/.torch
	$(PIP) -q -e '.[dev]'
	touch $@ $(VENV)/.installed

$(VENV_CUDA)/.installed-dev: setup.py
	$(PYTHON) -m venv $(VENV_CUDA)
	$(VENV_CUDA)/bin/python -m pip install --disable-pip-version-check -q --no-compile torch==$(TORCH_CUDA) -e '.[dev]'
	touch $@
