PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
OLDEST := $(CURDIR)/.venv/oldest

.PHONY: setup demo test test-slow test-cluster test-oldest test-gpu gpu-report bench lint

setup: $(READY)

$(READY): requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r requirements.txt
	touch $@

demo: $(READY)
	$(BIN)/python train_nmt.py --config demo
	@echo
	printf '%s\n' 'the small dog follows the happy farmers in the garden' 'the old sailors greet the red robot' \
		| $(BIN)/python train_nmt.py predict --model runs/train_nmt/demo

test: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow and not cluster and not gpu"

test-slow: $(READY)
	$(BIN)/python -m pytest -n 2 --dist worksteal -m slow

test-cluster: $(READY)
	$(BIN)/python -m pytest -rs -m cluster

# The demos under the oldest Python and PyTorch that pyproject.toml admits, from conda-forge.
test-oldest:
	micromamba create --yes --quiet --prefix $(OLDEST) --channel conda-forge python=3.11 "pytorch=2.10=cpu_*" pip
	$(OLDEST)/bin/python -m pip install --quiet ".[nmt,seq2seq,sl,caption,mrp]"
	cd $(OLDEST) && printf '%s\n' nmt seq2seq sl caption mrp \
		| OMP_NUM_THREADS=1 xargs -P 2 -I NAME env bin/train-NAME --config demo --max_steps 8 --resume restart

test-gpu: $(READY)
	$(BIN)/python -m pytest -rs -m gpu

# With this machine's own Python unless there is a .venv, since it must need no network.
gpu-report:
	$(if $(wildcard $(READY)),$(BIN)/python,$(PYTHON)) benchmarks/gpu_report.py

bench: $(READY)
	$(BIN)/python benchmarks/operators.py
	$(BIN)/python benchmarks/shares.py $(if $(DATA),--data "$(DATA)")

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
