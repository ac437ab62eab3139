PYTHON ?= python3
VENV ?= .venv
WORKERS ?= 2
BIN := $(VENV)/bin
LOWEST := torch==2.11.0 triton==3.6.0 transformers==5.17.0 numpy==1.26.4 peft==0.20.0 trl==1.20.0 pyarrow==24.0.0
TRITONS ?= 3.6.0 3.8.0 3.9.0
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n $(WORKERS) --dist worksteal --timeout 600

# Packages install without bytecode, so the first import of each module must be able to write it.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint test-long test-pretrained test-lowest test-tritons test-trainers test-install bench api gpu

demo: $(VENV)/ready
	$(BIN)/moe-torch train

test: $(VENV)/ready
	$(PYTEST)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-long: $(VENV)/ready
	$(PYTEST) -m long

# Downloads about 3 GB of real models.
test-pretrained: $(VENV)/ready
	$(BIN)/python -m pytest -q -m pretrained

test-lowest:
	$(MAKE) test VENV=.venv-lowest PINS="$(LOWEST)"

# The kernels under the Triton that each other supported torch pins, and under the newest.
# The interpreter of 3.6 needs an older NumPy.
test-tritons: $(VENV)/ready
	for version in $(TRITONS); do \
		$(BIN)/python -m pip install -q --no-deps --target build/triton-$$version \
			triton==$$version "numpy<2.4" \
		&& PYTHONPATH=build/triton-$$version $(PYTEST) tests/kernels tests/ops/test_fp8.py || exit; \
	done

# torchtitan needs another torch and another datasets than the other tests have.
test-trainers: .venv-trainers/ready
	$(MAKE) -o .venv-trainers/ready test VENV=.venv-trainers PYTEST_ADDOPTS="tests/integrations"

.venv-trainers/ready: pyproject.toml
	$(PYTHON) -m venv .venv-trainers
	.venv-trainers/bin/python -m pip install -q --no-compile -e ".[deepspeed,torchtitan,testing]" \
		"torch==2.15.*" compressed-tensors peft pytest pytest-timeout pytest-xdist
	touch $@

test-install: $(VENV)/ready
	bash tools/test_install.sh $(BIN)/python

bench: $(VENV)/ready
	$(BIN)/moe-torch bench --table training inference

api: $(VENV)/ready
	$(BIN)/python -W error::UserWarning -m pdoc --docformat google -o build/api \
		moe_core moe_core.reference moe_core.testing moe_torch moe_torch.distributed moe_torch.hf \
		moe_torch.testing moe_torch.integrations.accelerate moe_torch.integrations.lightning

# Installs nothing and needs no network: it uses the torch, Triton and pytest of $(PYTHON).
gpu:
	$(PYTHON) -m benchmarks.gpu $(FLAGS)

PINS ?= -c requirements-dev.txt
$(VENV)/ready: pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q --no-compile $(PINS) -e ".[dev]"
	touch $@
