PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# Most tests wait on real processes, so more of them than cores can run at once.
JOBS ?= 5
# Or every process compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo unit test lint test-lowest pin

demo: $(VENV)/.product
	SWEEPCTL_HOME=.demo $(BIN)/sweepctl run examples/clocks-and-caps.toml --simulate h100
	SWEEPCTL_HOME=.demo $(BIN)/sweepctl report clocks-and-caps -o .demo/report.html
	SWEEPCTL_HOME=.demo $(BIN)/sweepctl tune --simulate h100 --max-slowdown 5% --report .demo/tuning.html

# The tests that start no process. They need no compiler, database server or root.
unit: $(VENV)/.test
	$(BIN)/python -m pytest tests/unit -n 2 --dist worksteal

test: $(VENV)/.test
	$(BIN)/python -m pytest -n $(JOBS) --dist worksteal

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The suite again, with each dependency at the lower bound that pyproject.toml states.
test-lowest: $(VENV)/.test
	$(PYTHON) -m venv $(VENV)/lowest
	$(VENV)/lowest/bin/pip install -q -e '.[test]' $$(sed -n '/^dependencies/,/^]/s/.*"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml)
	$(VENV)/lowest/bin/python -m pytest -n $(JOBS) --dist worksteal --ignore tests/system/test_slurm.py

# Record a release under tests/fixtures, for the tests named test_released.py: make pin RELEASE=commit
pin: $(VENV)/.test
	cd tests/support && $(abspath $(BIN))/python -m released.pin $(or $(RELEASE),$(error name a commit or tag: make pin RELEASE=v0.2.0))

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: $(VENV)/.product
	$(BIN)/pip install -q -e '.[$*]'
	touch $@
