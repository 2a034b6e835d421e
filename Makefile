# Each target sets up .venv first if need be. docs/install.md has the plain pip equivalents.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
DEMO_RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo test test-fast lint setup try-wheel

demo: $(READY)
	for mode in base tcr; do \
		$(BIN)/lm_eval --model tcr-hf --tasks objc_4 --limit 8 --batch_size 8 --log_samples \
			--model_args mode=$$mode,trace=$(DEMO_RUN)/$$mode/trace.jsonl \
			--output_path $(DEMO_RUN)/$$mode || exit; \
	done
	$(BIN)/tcr align $(DEMO_RUN)/tcr
	$(BIN)/tcr report $(DEMO_RUN)/base $(DEMO_RUN)/tcr --out $(DEMO_RUN)/report.html

# Without cached bytecode, each process that a test starts would compile torch again.
test: $(READY)
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile

test-fast: $(READY)
	PYTHONDONTWRITEBYTECODE= HF_HUB_OFFLINE=1 $(BIN)/python -m pytest -n 2 --dist loadfile -m "not slow"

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
