PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test test-gpu lint bench docs downstream

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt torch
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(READY)
	$(BIN)/python examples/gpt.py $(ARGS)

test: $(READY)
	$(BIN)/pytest --quiet --numprocesses 2 --dist worksteal $(ARGS)

test-gpu: $(READY)
	$(BIN)/python -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(BIN)/pytest --quiet -m gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(READY)
	for benchmark in benchmarks/[a-z]*.py; do $(BIN)/python $$benchmark || exit; done

PUBLIC := accelerators callbacks cli compat errors loggers plugins profilers strategies tuner utilities

docs: $(READY)
	$(BIN)/pdoc --docformat google --output-directory site fulmen $(addprefix fulmen.,$(PUBLIC))

.venv-downstream/.ready: downstream/requirements.txt constraints.txt
	$(PYTHON) -m venv .venv-downstream
	.venv-downstream/bin/pip install --quiet --constraint constraints.txt torch
	.venv-downstream/bin/pip install --quiet --constraint constraints.txt --requirement $< --editable .
	touch $@

downstream: .venv-downstream/.ready
	.venv-downstream/bin/python downstream/compare.py $(ARGS)
