PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BENCH ?= [a-z]*

# `make test-gpu VENV=no` uses the environment of $(PYTHON), such as one with a CUDA build of torch.
ifeq ($(VENV),no)
RUN := $(PYTHON)
NEEDS :=
else
RUN := $(BIN)/python
NEEDS := $(READY)
endif

.PHONY: demo test test-cpu test-pretend test-gpu test-long test-versions smoke-versions lint bench zoo zoo-hub kills docs downstream

# Fulmen and what it needs, which is enough for the demo.
.venv/.installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --constraint constraints.txt --editable .
	touch $@

# uv installs the many development packages in a fifth of pip's time.
$(READY): .venv/.installed
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: .venv/.installed
	$(BIN)/python examples/gpt.py $(ARGS)

# Three workers keep two cores busy, as many tests wait for other processes.
IN_PARALLEL := --quiet --numprocesses 3 --dist worksteal
PYTEST := $(BIN)/pytest $(IN_PARALLEL)

test: test-cpu test-pretend

test-cpu: $(READY)
	CUDA_VISIBLE_DEVICES= $(PYTEST) -m "not gpu" $(ARGS)

test-pretend: $(READY)
	env -u CUDA_VISIBLE_DEVICES PRETEND_GPUS=4 $(PYTEST) -m gpu -rfEs $(ARGS)

# All tests, with ten times the draws and the whole of each matrix. `FULMEN_SEED=n` chooses other draws.
LONG := FULMEN_DRAWS=10 FULMEN_FULL_MATRIX=1 $(PYTEST) --timeout 3600

test-long: $(READY)
	CUDA_VISIBLE_DEVICES= $(LONG) -m "not gpu" $(ARGS)
	env -u CUDA_VISIBLE_DEVICES PRETEND_GPUS=4 $(LONG) -m gpu $(ARGS)
	env -u CUDA_VISIBLE_DEVICES PRETEND_GPUS=8 $(LONG) -m gpu -k "pair_of_dimensions or three_dimensions" $(ARGS)

# The CPU tests on the oldest torch that is served and on the newest release, each in an environment of its own.
TORCH_oldest := torch==2.11.0
TORCH_newest := torch
VERSIONS ?= oldest newest

.venv-torch-%/.ready: pyproject.toml | .venv/.installed
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) "$(TORCH_$*)" $(shell grep ^lightning constraints.txt) --editable ".[dev]"
	touch $@

test-versions: $(VERSIONS:%=.venv-torch-%/.ready)
	for version in $(VERSIONS); do \
		CUDA_VISIBLE_DEVICES= .venv-torch-$$version/bin/pytest $(IN_PARALLEL) -m "not gpu" $(ARGS) || exit; \
	done

# What we assume of torch; training, saving and resuming under each strategy; and an export.
smoke-versions: ARGS = tests/integrations/test_torch_internals.py tests/commands/test_doctor.py \
	tests/test_examples.py::test_fine_tuning_under_fsdp_goes_on_where_it_stopped_and_exports
smoke-versions: test-versions

test-gpu: $(NEEDS)
	$(RUN) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch finds no CUDA device.')"
	$(RUN) -m pytest --quiet -m gpu $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python .ci/private_names.py

bench: $(NEEDS)
	for benchmark in benchmarks/$(BENCH).py; do $(RUN) $$benchmark || exit; done

zoo: $(NEEDS)
	$(RUN) zoo/run.py $(ARGS)

zoo-hub: $(NEEDS)
	$(RUN) zoo/hub.py $(ARGS)

kills: $(NEEDS)
	$(RUN) benchmarks/kills.py --kills 1000 $(ARGS)

PUBLIC := accelerators callbacks cli compat demos errors fabric loggers plugins profilers strategies tuner utilities

docs: $(READY)
	$(BIN)/pdoc --docformat google --output-directory site fulmen $(addprefix fulmen.,$(PUBLIC))

.venv-downstream/.ready: downstream/requirements.txt downstream/requirements-no-deps.txt constraints.txt
	$(PYTHON) -m venv .venv-downstream
	.venv-downstream/bin/pip install --quiet --constraint constraints.txt torch
	.venv-downstream/bin/pip install --quiet --constraint constraints.txt --requirement $< --editable .
	.venv-downstream/bin/pip install --quiet --no-deps --requirement downstream/requirements-no-deps.txt
	touch $@

downstream: .venv-downstream/.ready
	.venv-downstream/bin/python downstream/compare.py $(ARGS)
