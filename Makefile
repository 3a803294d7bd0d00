PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: run test conformance lint

# Pass options as in: make run ARGS="--overwrite quant.scheme=w4a16"
run: $(VENV)/.installed
	$(BIN)/hwqat run qat $(ARGS)

test: $(VENV)/.installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile $(ARGS)

conformance: $(VENV)/.installed-dev
	$(BIN)/hwqat backends check cpu --simulate cuda --simulate xpu --simulate npu \
		--json outputs/conformance.json --junit outputs/conformance.xml --html outputs/conformance.html $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: pyproject.toml constraints.txt $(wildcard backends/cpu/hwqat_cpu/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt $(wildcard backends/cpu/hwqat_cpu/*.[ch])
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@ $(VENV)/.installed
