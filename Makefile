PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The Slurm tests mostly wait, so more workers than cores pay off.
WORKERS ?= 6
# Name a Python that has pytest, hypothesis and our dependencies, and nothing is installed.
GPU_PYTHON ?=
# pytest's arguments, to run only some of test-site.
TESTS ?=

.PHONY: demo test test-gpu test-site test-packages deb rpm lint bench soak fuzz mutants

demo: $(VENV)/.installed
	@$(BIN)/gpuhealth demo

test: $(VENV)/.installed-dev
	$(BIN)/python -m compileall -q slurm_gpuhealth
	PYTHONDONTWRITEBYTECODE= $(BIN)/pytest -n $(WORKERS) --dist worksteal

test-gpu: $(if $(GPU_PYTHON),,$(VENV)/.installed-dev)
	$(or $(GPU_PYTHON),$(BIN)/python) -m pytest -v -s --tb=short tests/gpu/on_hardware.py

# Its own tests change the machine's units and hosts, so they run one at a time.
test-site:
	tests/site/run.sh pytest $(or $(TESTS),tests/site)
	$(if $(TESTS),,tests/site/run.sh pytest -n $(WORKERS) --dist worksteal \
	    $(addprefix tests/,slurm on_slurm spank agent network fleet/test_load.py cli/test_doctor.py))

deb rpm: $(VENV)/.installed-dev
	$(BIN)/python packaging/make_package.py $@ $(PACKAGE_OPTIONS)

test-packages: $(VENV)/.installed-dev
	$(BIN)/pytest -v --tb=short tests/packages/in_debian.py

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict slurm_gpuhealth
	$(BIN)/lint-imports

bench: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks

soak: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.soak_simulated --steps 1000000
	$(BIN)/python -m benchmarks.soak
	AGENT=checks $(BIN)/python -m benchmarks.soak

fuzz: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m benchmarks.fuzz
	$(BIN)/python -m benchmarks.linear

mutants: $(VENV)/.installed-dev
	$(BIN)/pip install --quiet 'mutmut>=3.10'
	rm -rf build/mutants
	$(BIN)/mutmut run
	$(BIN)/mutmut results

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --upgrade pip

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	@touch $@

$(VENV)/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ $(VENV)/.installed
