PYTHON ?= python3
PY := .venv/bin/python

.PHONY: run test test-quick test-oldest gpu-check

run: .venv/installed
	@if $(PY) data.py --dataset mnist; then $(PY) results/crossover.py; \
	else echo "MNIST can be neither found nor fetched, so this run uses the bundled digits."; \
	$(PY) results/crossover.py --digits; fi

test: .venv/installed
	$(PY) -m pytest

# The equations, and one method for each kind of loop
test-quick: .venv/installed
	$(PY) -m pytest -m quick

# Does nanoDG work on your card? FLAGS=--cpu runs the same steps without one.
gpu-check: .venv/installed
	$(PY) benchmarks/gpu_check.py $(FLAGS)

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(PY) -m pip install -e ".[dev]"
	touch $@

# The tests on the minimum of each dependency in pyproject.toml. TESTS="-m quick" runs only some.
test-oldest: .venv-oldest/installed
	.venv-oldest/bin/python -m pytest $(TESTS)

.venv-oldest/installed: pyproject.toml tools/minimums.py
	$(PYTHON) -m venv .venv-oldest
	$(PYTHON) tools/minimums.py > .venv-oldest/minimums.txt
	.venv-oldest/bin/python -m pip install --constraint .venv-oldest/minimums.txt -e ".[dev]"
	touch $@
