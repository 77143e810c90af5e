PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
NODE_MODULES := labext/node_modules/.package-lock.json
EXTENSION_SOURCES := $(shell find labext/src labext/schema python/gradwatch/wording/[a-z]*/ -type f) labext/package-lock.json

# Packages are installed uncompiled, so without a cache each new process would compile PyTorch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-gpu lint lint-python lint-typescript format link notebooks screenshots bench opinfo matrix lowest dist

demo: $(INSTALLED)  ## open JupyterLab on the first notebook
	$(BIN)/jupyter lab $(if $(filter 0,$(shell id -u)),--allow-root) $(LAB_FLAGS) notebooks/01-getting-started.ipynb

# In their order, so that the browser tests stay together and share their servers.
test: $(INSTALLED) system-packages  ## run every test
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder
	$(BIN)/pytest tests/gpu

test-gpu: $(INSTALLED)  ## run the cases on CUDA, or with a CPU build of torch on its stand-in
	$(BIN)/pytest tests/gpu

lint: lint-python lint-typescript  ## run the linters and type checkers

lint-python: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

lint-typescript: $(INSTALLED)
	cd labext && npm run lint && npm run typecheck

format: $(INSTALLED)
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .

link: $(INSTALLED)  ## serve the extension from this checkout, for the edit-and-reload loop
	$(BIN)/python scripts/link_extension.py

notebooks: $(INSTALLED) system-packages  ## run the notebooks, and store their outputs
	$(BIN)/python scripts/refresh_notebooks.py

screenshots: $(INSTALLED) system-packages
	$(BIN)/python scripts/screenshots.py

bench: $(INSTALLED) system-packages
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/nan.py
	$(BIN)/python benchmarks/scaling.py
	$(BIN)/python benchmarks/memory.py
	$(BIN)/python benchmarks/report_time.py
	$(BIN)/python benchmarks/viewer.py

opinfo: $(INSTALLED)  ## sweep all of PyTorch's op database
	GRADWATCH_STRICT=1 $(BIN)/python tests/opinfo_sweep.py

dist: $(INSTALLED)
	$(BIN)/python -m build

matrix: $(INSTALLED)  ## run the Python tests on other releases of PyTorch
	scripts/torch_matrix.sh $(BIN)/python

lowest: $(INSTALLED) system-packages  ## run the tests on the oldest versions that are allowed
	RELEASES=lowest scripts/torch_matrix.sh $(BIN)/python

$(INSTALLED): pyproject.toml $(EXTENSION_SOURCES) $(VENV)/.torch $(NODE_MODULES)
	$(BIN)/uv pip install --quiet --python $(BIN)/python \
		--reinstall-package gradwatch --editable ".[dev]"
	touch $@

# pip fetches torch, so that its settings can choose the build. uv is far quicker for the rest.
$(VENV)/.torch:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --no-compile "$(TORCH)" uv
	touch $@

$(NODE_MODULES): labext/package-lock.json
	cd labext && npm ci --include=dev --prefer-offline --no-audit --no-fund --loglevel=error

.PHONY: system-packages
system-packages:
	@scripts/system_packages.sh
