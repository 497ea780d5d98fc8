# The first of these that exists. VERL needs Python 3.10 to 3.12.
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10; do \
	$$p -c 'import sys; sys.exit(not (3, 10) <= sys.version_info[:2] <= (3, 12))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
PYTEST = $(BIN)/pytest $(PYTEST_ARGS)
TORCH := $(shell grep -o 'torch==[0-9.]*' pyproject.toml)
# Ray runs with no route out. Where namespaces are forbidden, `make demo OFFLINE=` does without.
OFFLINE ?= tools/offline

.PHONY: setup demo test test-fast test-verl test-slurm test-guests soak lint

setup: .venv/.verl

demo: setup
	$(OFFLINE) $(BIN)/rdma-launch submit examples/quickstart/job.yaml --local

# Every tier runs, even after one has failed.
test: setup
	$(MAKE) --keep-going --jobs=1 test-fast test-guests test-verl test-slurm

test-fast: .venv/.dev
	$(PYTEST) -m 'not (verl or slurm or guests or soak)' --junitxml=build/junit/fast.xml

test-verl: setup
	$(PYTEST) -m 'verl and not soak' --junitxml=build/junit/verl.xml

# The tests without Ray mostly wait for Slurm, each in a lab of its own.
test-slurm: setup
	$(PYTEST) --numprocesses=2 --dist=loadgroup -m 'slurm and not soak' --junitxml=build/junit/slurm.xml

# The emulated guests often leave a core idle, which the containers take.
test-guests: .venv/.dev
	$(PYTEST) --numprocesses=2 --dist=loadgroup -m 'guests and not soak' --junitxml=build/junit/guests.xml

soak: setup
	$(PYTEST) -m soak --junitxml=build/junit/soak.xml

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --package plugins
	PATH="$(CURDIR)/$(BIN):$$PATH" ansible-lint </dev/null
	shellcheck .ci/run tools/labkit/machines/stand_ins/usr/local/sbin/modprobe
	for job in examples/*/job.yaml; do $(BIN)/rdma-launch render $$job | shellcheck --exclude=SC2016 - || exit; done

.venv/.dev: pyproject.toml
	@test -n "$(PYTHON)" || { echo "Python 3.10, 3.11 or 3.12 is needed: make PYTHON=/path/to/python" >&2; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

# torch goes first, so that TORCH_INDEX can choose its build.
.venv/.verl: .venv/.dev
	$(BIN)/pip install --quiet $(if $(TORCH_INDEX),--index-url '$(TORCH_INDEX)') '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev,verl]'
	touch $@
