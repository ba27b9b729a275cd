# Each target sets up what it needs in .venv. ARGS goes to pytest, doctest or the script.
PYTHON ?= python3
ARGS ?=

VENV := .venv
BIN := $(CURDIR)/$(VENV)/bin
# Naming a shell makes GNU Make 4.3 look commands up in this PATH, not in its own.
SHELL := /bin/bash
export PATH := $(BIN):$(PATH)

PIP := "$(BIN)/python" -m pip --disable-pip-version-check
EDITABLE := build/editable
# MindSpore's requirements conflict with the other tests', so it has an environment of its own.
MINDSPORE := $(VENV)/mindspore
# Several makes may share one checkout.
LOCKED := flock $(VENV)/.lock
CXX_FILES = $(shell find native tests -name '*.cpp' -o -name '*.hpp')

.PHONY: setup build demo test test-gpu test-long test-native test-platforms wheels bench lint format clean
.NOTPARALLEL:

setup: $(VENV)/.with-test $(VENV)/.with-dev build

build: $(EDITABLE)/.installed
	@$(LOCKED) cmake --build $(EDITABLE)
	@$(LOCKED) cmake --install $(EDITABLE) --prefix \
	  "$$("$(BIN)/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')" >/dev/null

demo: build
	"$(BIN)/ebbtide" run --budget 512M examples/heat.py

test: $(VENV)/.with-test build
	"$(BIN)/python" -m pytest $(ARGS)

test-long: $(VENV)/.with-test $(VENV)/.with-test-long $(MINDSPORE)/.installed build
	"$(BIN)/python" -m pytest -m long --timeout 3600 $(ARGS)

test-platforms: $(VENV)/.with-test $(VENV)/.with-wheels build
	"$(BIN)/python" -m pytest -m platform --timeout 3600 $(ARGS)

# This installs nothing, so PYTHON must have PyTorch and the build tools. See docs/accelerators.md.
test-gpu:
	PATH="$${PATH#"$(BIN):"}" $(PYTHON) tests/frameworks/gpu_check.py $(ARGS)

wheels: $(VENV)/.with-wheels
	"$(BIN)/python" scripts/build_wheels.py $(ARGS)

test-native: test-native-asan test-native-tsan

SANITIZE_asan := address,undefined
SANITIZE_tsan := thread
# Older sanitizer runtimes cannot start under the wider address randomisation of newer kernels.
FIXED_LAYOUT = $(shell setarch -R true 2>/dev/null && echo setarch -R)
test-native-%: $(VENV)/.build-tools
	cmake -S . -B build/$* -G Ninja --log-level=WARNING \
	  -DEBBTIDE_PACKAGE=OFF -DEBBTIDE_TESTS=ON -DEBBTIDE_SANITIZE=$(SANITIZE_$*)
	flock build/$* cmake --build build/$*
	$(FIXED_LAYOUT) build/$*/ebbtide_tests $(ARGS)

bench: $(VENV)/.with-test build
	"$(BIN)/python" benchmarks/compare.py $(ARGS)

lint: $(VENV)/.with-dev build
	ruff check .
	ruff format --check .
	mypy
	lint-imports --no-cache
	clang-format --dry-run --Werror $(CXX_FILES)
	find native -name '*.cpp' | xargs -n 1 -P "$$(nproc)" clang-tidy --quiet -p $(EDITABLE)

format: $(VENV)/.with-dev
	ruff check --fix-only .
	ruff format .
	clang-format -i $(CXX_FILES)

clean:
	rm -rf build dist

$(VENV)/.build-tools:
	test -x $(VENV)/bin/python || $(PYTHON) -m venv $(VENV)
	$(LOCKED) $(PIP) install --quiet 'scikit-build-core>=0.11' 'nanobind>=2.4' cmake ninja
	touch $@

$(MINDSPORE)/.installed: | $(VENV)/.build-tools
	$(LOCKED) $(PYTHON) -m venv $(MINDSPORE)
	$(LOCKED) $(MINDSPORE)/bin/python -m pip --disable-pip-version-check install --quiet mindspore==2.10.0
	touch $@

INSTALL := $(LOCKED) $(PIP) install --quiet --no-build-isolation \
  --config-settings=build-dir=$(EDITABLE) --config-settings=cmake.build-type=RelWithDebInfo --editable

$(EDITABLE)/.installed: pyproject.toml $(VENV)/.build-tools
	$(INSTALL) .
	touch $@

$(VENV)/.with-%: pyproject.toml $(VENV)/.build-tools
	$(INSTALL) '.[$*]'
	touch $@
