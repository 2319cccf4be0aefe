PYTHON ?= python3
BIN := .venv/bin
KERNEL := $(wildcard indexer/kernel/*.pyx indexer/kernel/*.pxi indexer/kernel/*.h)
CHART := charts/kvrouter/Chart.yaml
PIP := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
CONDA := $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
BUILDER ?= $(firstword $(foreach name,docker podman buildah,$(if $(shell command -v $(name)),$(name))))
IMAGE ?= kvrouter:$(shell sed -n 's/^version: &version "\(.*\)"/\1/p' $(CHART))
export PATH := $(PATH):$(CURDIR)/.tools/bin
unexport PYTHONDONTWRITEBYTECODE # many tests start a process, which would compile everything again

.PHONY: run test test-all lint fuzz bench image image-check proto redis clean

run: .venv/.built
	$(BIN)/kvrouter demo $(ARGS)

test: .venv/.dev redis
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "not slow" $(ARGS)

test-all: test
	$(BIN)/pytest -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

fuzz: .venv/.dev
	$(BIN)/python -m tests.fuzz $(ARGS)

bench: .venv/.dev
	$(BIN)/python -m benchmarks.run $(ARGS)

image:
	@test -n "$(BUILDER)" || { echo "Install Docker, Podman or Buildah first."; exit 1; }
	$(BUILDER) build --tag $(IMAGE) $(ARGS) .

image-check: .venv/.dev
	BUILDER=$(BUILDER) IMAGE=$(IMAGE) $(BIN)/pytest tests/image/check_image.py $(ARGS)

proto: .venv/.dev
	$(BIN)/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. api/picker/ext_proc.proto

# Without it the tests that need Redis are skipped, and say so.
redis:
	@command -v redis-server >/dev/null || test -z "$(CONDA)" || \
		$(CONDA) $(if $(wildcard .tools/conda-meta),install,create) --yes --quiet \
			--prefix $(CURDIR)/.tools --override-channels --channel conda-forge redis-server || \
		echo "redis-server could not be installed; its tests will be skipped."

clean:
	rm -rf .venv .tools build dist *.egg-info indexer/kernel/*.so

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "kvrouter needs Python 3.11 or later. Try: make PYTHON=python3.12"; exit 1; }
	$(PYTHON) -m venv .venv

.venv/.built: pyproject.toml setup.py constraints.txt $(CHART) $(KERNEL) | $(BIN)/pip
	@echo "Installing into .venv and compiling the kernel; this takes a minute or two."
	$(PIP) --editable .
	@touch $@

.venv/.dev: pyproject.toml setup.py constraints.txt $(CHART) $(KERNEL) | $(BIN)/pip
	@echo "Installing the test tools into .venv and compiling the kernel."
	$(PIP) --editable '.[dev]'
	@touch $@ .venv/.built
