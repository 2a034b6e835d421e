# Each target sets up .venv first if need be. docs/install.md has the plain pip equivalents.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
DEMO_RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)
DEMO := $(BIN)/lm_eval --model tcr-hf --tasks parity_nl_20 --limit 6 --log_samples

.PHONY: demo test test-fast gpu lint setup try-wheel

demo: $(READY)
	$(DEMO) --output_path $(DEMO_RUN)/plain --model_args mode=base
	$(DEMO) --output_path $(DEMO_RUN)/corrected --model_args trace=$(DEMO_RUN)/corrected/trace.jsonl
	$(BIN)/tcr align $(DEMO_RUN)/corrected
	$(BIN)/tcr report $(DEMO_RUN)/plain $(DEMO_RUN)/corrected --out $(DEMO_RUN)/report.html

# Without cached bytecode, each process that a test starts would compile torch again.
test: $(READY)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist worksteal

test-fast: $(READY)
	PYTHONDONTWRITEBYTECODE= HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m "not slow"

# On an idle GPU with 60 GB: all that needs one.
gpu: $(READY)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 8 tests/gpu
	TCR_TEST_7B=1 $(BIN)/python -m pytest tests/gpu -k 7b
	$(BIN)/python -m benchmarks.gpu --only "hf at 64" "junk base" "junk tcr 3" undrafted

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy lm_eval_tcr startup benchmarks

try-wheel: $(READY)
	$(BIN)/python .ci/try_install.py wheel

setup: $(READY)

# An editable install copies the start-up hook, so a change to it needs a new install.
$(READY): pyproject.toml pins.txt startup/lm_eval_tcr.pth startup/_lm_eval_tcr_hook.py
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --no-compile --constraint pins.txt --editable ".[dev]"
	touch $@
