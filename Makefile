PYTHON ?= python3
BIN := .venv/bin
UV := $(BIN)/uv
NATIVE := pyproject.toml hatch_build.py Cargo.toml Cargo.lock \
	$(wildcard crates/*/*.toml) $(shell find crates/*/src -name '*.rs')

PYTEST := $(BIN)/pytest -q --numprocesses 3 --dist loadfile

.PHONY: demo install test components test-components lint format protos reference bench lock

demo: install ## Run the example batch with a live timeline
	@PATH="$(CURDIR)/$(BIN):$$PATH" examples/demo.sh

install: .venv/.installed ## Build toolwave into .venv

test: install ## Run the tests that need only Python and Rust
	cargo test --locked --quiet
	$(PYTEST)

components: install
	scripts/install-components.sh
	$(MAKE) -C clients/go player
	$(MAKE) -C clients/dsh install

test-components: components ## Install the outside programs, and run the tests that use them
	scripts/install-cluster.sh
	PATH="$(CURDIR)/.components/bin:$$PATH" $(PYTEST) -m components

lint: install ## Lint, type-check, and check that the generated code is current
	cargo fmt --check
	cargo clippy --locked --all-targets --all-features --quiet -- -D warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/python -m mypy.stubtest toolwave.scheduler._native
	$(BIN)/buf lint protos
	$(BIN)/buf format --diff --exit-code protos
	$(BIN)/lint-imports --no-cache --no-logo
	scripts/generate-protos.sh --check
	$(BIN)/python scripts/generate_reference.py --check
	for part in clients/go clients/typescript clients/dsh deploy; do $(MAKE) -C $$part lint || exit; done

format: install
	cargo fmt
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/buf format --write protos

protos: .venv/.dependencies ## Regenerate each language's stubs from protos/
	scripts/generate-protos.sh
	$(MAKE) -C clients/go stubs
	$(MAKE) -C clients/typescript stubs

reference: install ## Regenerate docs/reference from the code and the protos
	$(BIN)/python scripts/generate_reference.py

bench: components .components/litellm ## Run the benchmarks, and write their tables into docs/
	$(UV) pip install --quiet --python $(BIN)/python --require-hashes -r bench/requirements.lock
	$(BIN)/python -m bench

# LiteLLM pins versions that clash with ours, and some that have no build for Python 3.15.
.components/litellm: bench/litellm.lock | $(UV)
	$(UV) venv --quiet --clear --python 3.14 $@
	$(UV) pip install --quiet --python $@/bin/python -r bench/litellm.lock

lock: $(UV) ## Pin the Python dependencies at their latest releases
	$(UV) pip compile --quiet --upgrade --universal --generate-hashes --no-header \
		pyproject.toml --group dev -o requirements.lock
	$(UV) pip compile --quiet --upgrade --universal --generate-hashes --no-header \
		--group bench -c requirements.lock -o bench/requirements.lock
	echo 'litellm[proxy]' | $(UV) pip compile --quiet --upgrade --python-version 3.14 \
		--no-header --no-annotate - -o bench/litellm.lock

$(UV):
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.dependencies: requirements.lock | $(UV)
	$(UV) pip install --quiet --python $(BIN)/python --require-hashes --compile-bytecode \
		-r requirements.lock
	@touch $@

.venv/.installed: .venv/.dependencies $(NATIVE)
	@echo "Compiling the Rust parts; the first time takes a few minutes."
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --reinstall --editable .
	@touch $@
