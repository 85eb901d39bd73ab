BIN := ../typescript/node_modules/.bin
UV := ../../.venv/bin/uv
CLIENT := ../typescript/build/test/player.js
INSTALLED := node_modules/.package-lock.json
DSH := ../../.components/dsh
SANDBOX := ../../.components/bubblewrap
# docs/dsh.md names this version.
DSH_VERSION := 0.2.1rc2

.PHONY: plugin install lint format always

plugin: build/src/index.js ## Build the plugin

install: plugin $(DSH)/version-$(DSH_VERSION) $(SANDBOX)/bin/bwrap ## Also install the real dsh, for the tests

lint: $(CLIENT) $(INSTALLED)
	$(BIN)/tsc --noEmit
	$(BIN)/eslint
	$(BIN)/prettier --log-level warn --check src

format: $(CLIENT)
	$(BIN)/prettier --log-level warn --write src

build/src/index.js: $(CLIENT) $(INSTALLED) tsconfig.json $(wildcard src/*.ts)
	$(BIN)/tsc --noEmitOnError

$(CLIENT): always
	@$(MAKE) --silent -C ../typescript player

$(INSTALLED): package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund --loglevel error

# Its makers ship it, with a Node.js of its own, as a Python package.
$(DSH)/version-$(DSH_VERSION):
	$(UV) venv --quiet --clear --python ../../.venv/bin/python $(DSH)
	$(UV) pip install --quiet --python $(DSH)/bin/python deepseek-harness-sdk==$(DSH_VERSION)
	@touch $@

# Without it, dsh refuses to run commands.
$(SANDBOX)/bin/bwrap:
	micromamba create --quiet --yes --prefix $(abspath $(SANDBOX)) --override-channels \
		--channel conda-forge bubblewrap
