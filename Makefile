PYTHON ?= python3
BIN := .venv/bin
# One worker more than CI has cores, since many tests wait for a browser or another process.
PYTEST := -m pytest -n 3 --dist worksteal
# What CI runs under the oldest and the newest versions: each private name, and the core.
CORE := tests/engine/test_jax_internals.py tests/engine/test_library_internals.py \
	tests/checkpoints/test_orbax_internals.py tests/tracking/test_private_names.py \
	tests/engine/test_current_code.py tests/engine/test_exactness.py tests/engine/test_sharding.py \
	tests/checkpoints/test_saving.py tests/test_formats.py tests/tracking/test_queries.py \
	tests/engine/test_cpu_forms.py tests/engine/step/test_reuse.py \
	tests/engine/execute/test_cache.py::test_a_second_process_compiles_nothing_and_has_the_same_bits \
	tests/engine/models/test_nnx.py::test_bfloat16_trains_and_resumes \
	tests/fit/test_advice.py::test_the_line_loses_no_callback \
	tests/replay/test_explain.py::test_a_batch_of_fewer_rows_than_devices
# The other tests that depend on versions: they read jaxprs, or take models and optimizers apart.
VERSIONED := tests/engine/models tests/engine/step tests/engine/execute/test_cache.py \
	tests/engine/test_right_update.py tests/engine/test_values.py tests/fit/test_edits.py \
	tests/fit/test_updates.py tests/replay/test_explain.py tests/recipe/test_describing.py
VERSIONED += -m "first_case or not slow and not heavy"
# Those whose Trainers take all the devices that there are.
ON_ANY_MESH := tests/engine/data tests/engine/test_values.py tests/test_formats.py
BUILT := nbtrain/views/dashboard.js nbtrain/server/ui.js nbtrain/server/labextension
# An install copies the extension, so its hash is in the stamp's name.
BASE := .venv/.base-$(notdir $(wildcard nbtrain/server/labextension/static/remoteEntry.*))
# The Python that Colab has, where this machine has it too. The newest JAX needs 3.12 or later.
COLAB_PYTHON ?= $(shell for p in python3.13 $(HOME)/.pyenv/versions/3.13*/bin/python python3.12 $(PYTHON); do \
	$$p -c "" 2>/dev/null && echo $$p && break; done)

.PHONY: demo lab test lint front-end check-front-end test-colab test-newest test-all bench accelerator notebooks screenshots

demo: $(BASE)
	@PATH="$(CURDIR)/$(BIN):$$PATH" nbtrain demo
	@echo "  (after: source .venv/bin/activate). For the live dashboard: make lab"

lab: .venv/.lab
	PATH="$(CURDIR)/$(BIN):$$PATH" jupyter lab notebooks/quickstart.ipynb --ServerApp.root_dir=. \
		$(if $(filter 0,$(shell id -u)),--allow-root)

test: .venv/.test lint check-front-end
	$(BIN)/python $(PYTEST)

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

front-end: labextension/node_modules/.package-lock.json
	cd labextension && npm run --silent check && npm run --silent build

# Builds again, and fails if that changes the committed files.
check-front-end:
	@if command -v npm >/dev/null; then \
		before=$$(find $(BUILT) -type f | sort | xargs cksum) && $(MAKE) --no-print-directory front-end && \
		{ [ "$$before" = "$$(find $(BUILT) -type f | sort | xargs cksum)" ] || \
		{ echo "The built front end was out of date. Commit the new files."; exit 1; }; }; \
	elif [ "$$CI" = true ]; then echo "The front end's checks need Node."; exit 1; \
	else echo "Skipped the front end's checks: they need Node."; fi

# The core, under the oldest versions that are supported, and under the newest that there are.
test-colab test-newest: test-%: .venv-%/.ready
	.venv-$*/bin/python $(PYTEST) $(CORE) -k "not schedule"

# What CI leaves out comes first, as that is the likelier to fail.
test-all: .venv-colab/.ready .venv-newest/.ready .venv/.heavy .venv-widgets7/.ready .venv-tunix/.ready
	@$(MAKE) --no-print-directory .venv-tpu/.ready || echo "libtpu cannot be installed here, so the TPU compiler's test will be skipped."
	$(BIN)/python $(PYTEST) -m slow
	$(BIN)/python -m pytest -m heavy
	CI=true TEST_BROWSER=firefox $(BIN)/python $(PYTEST) -m "browser and not slow and not heavy" tests/views tests/server
	JAX_NUM_CPU_DEVICES=1 $(BIN)/python $(PYTEST) $(ON_ANY_MESH)
	CI= .venv-colab/bin/python $(PYTEST) $(VERSIONED)
	CI= .venv-newest/bin/python $(PYTEST) $(VERSIONED)
	@$(MAKE) --no-print-directory test test-colab test-newest

# Its many processes share the bytecode.
bench: .venv/.bench .venv-newest/.ready
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m benchmarks

# On a GPU or a TPU: `make accelerator JAX=cuda13`, or `JAX=tpu`. Each part runs even if another fails.
# The flags give a GPU the same bits each time. They cost speed, so the benchmarks go without.
SAME_BITS := $(if $(findstring cuda,$(JAX)),XLA_FLAGS="--xla_gpu_exclude_nondeterministic_ops=true --xla_gpu_autotune_level=0")
accelerator:
	@test -n "$(JAX)" || { echo "Name JAX's extra for this machine: make accelerator JAX=cuda13, or JAX=tpu"; exit 1; }
	$(call environment,.venv-accelerator,$(COLAB_PYTHON))
	.venv-accelerator/bin/pip install --quiet -e . "jax[$(JAX)]" --group core-test --group bench grain tensorboard
	@export PATH="$(CURDIR)/.venv-accelerator/bin:$$PATH"; failed=0; \
	CI= $(SAME_BITS) python -m pytest tests/engine || failed=1; \
	$(SAME_BITS) nbtrain selftest || failed=1; \
	python -m benchmarks training convolutions feeding || failed=1; \
	exit $$failed

# Runs the notebooks again, and stores the outputs that nbval compares.
notebooks: .venv/.heavy .venv-tunix/.ready
	$(BIN)/python -m tests.record_notebooks $(filter-out %/fine-tune.ipynb,$(wildcard notebooks/*.ipynb))
	.venv-tunix/bin/python -m tests.record_notebooks notebooks/fine-tune.ipynb

screenshots: .venv/.test
	$(BIN)/python -m tests.screenshots

# $(1): the environment, $(2): its Python. Dependency groups need pip 25.1.
define environment
	@$(2) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "nbtrain needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	test -x $(1)/bin/pip || $(2) -m venv $(1)
	$(1)/bin/python -m pip install --quiet "pip>=25.1"
endef

$(BASE): pyproject.toml
	$(call environment,.venv,$(PYTHON))
	$(BIN)/pip install --quiet -e .
	@touch $@

.venv/.lab: $(BASE)
	$(BIN)/pip install --quiet -e ".[lab]"
	@touch $@

# PyTorch is only there to be tested against, so its large CUDA build is never taken.
.venv/.test: .venv/.lab
	$(BIN)/pip install --quiet --group test
	$(BIN)/python -m tests.install_torch
	@touch $@

.venv/.heavy .venv/.bench: .venv/.%: .venv/.test
	$(BIN)/pip install --quiet --group $*
	@touch $@

.venv-colab/.ready: pyproject.toml colab-pins.txt
	$(call environment,.venv-colab,$(COLAB_PYTHON))
	.venv-colab/bin/pip install --quiet -c colab-pins.txt -e . --group core-test grain \
		tensorboard "setuptools<81"
	@touch $@

.venv-newest/.ready: pyproject.toml
	@$(COLAB_PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 12) and "The newest JAX needs Python 3.12 or later. Name one: make COLAB_PYTHON=python3.13")'
	$(call environment,.venv-newest,$(COLAB_PYTHON))
	.venv-newest/bin/pip install --quiet --upgrade jax flax optax orbax-checkpoint -e . --group core-test
	@touch $@

.venv-widgets7/.ready: pyproject.toml colab-pins.txt
	$(call environment,.venv-widgets7,$(PYTHON))
	.venv-widgets7/bin/pip install --quiet -c colab-pins.txt -e . "jupyterlab<4" "jupyterlab_widgets<2" pytest
	rm -rf .venv-widgets7/share/jupyter/labextensions/nbtrain
	@touch $@

# For the fine-tuning notebook. Tunix limits the versions of JAX and safetensors.
.venv-tunix/.ready: pyproject.toml
	$(call environment,.venv-tunix,$(COLAB_PYTHON))
	.venv-tunix/bin/pip install --quiet -e . google-tunix==0.1.8 nbclient nbval
	@touch $@

# libtpu asks the cloud's metadata address for settings once JAX starts. Only tests/heavy/test_tpu.py
# runs this environment, and without a network.
.venv-tpu/.ready: pyproject.toml
	$(call environment,.venv-tpu,$(COLAB_PYTHON))
	.venv-tpu/bin/pip install --quiet -e . "jax[tpu]"
	@touch $@

labextension/node_modules/.package-lock.json: labextension/package-lock.json
	cd labextension && npm ci --silent --ignore-scripts
