BUF := ../../.venv/bin/buf
BIN := node_modules/.bin
INSTALLED := node_modules/.package-lock.json

.PHONY: player stubs lint format

player: build/test/player.js ## Build the client, and the programs that tests/ and bench/ run

stubs: $(INSTALLED) ## Regenerate src/generated from protos/
	$(BUF) generate

lint: $(INSTALLED) ## Lint, type-check, and check that the stubs are current
	$(BIN)/tsc --noEmit
	$(BIN)/eslint
	$(BIN)/prettier --log-level warn --check src test '!src/generated'
	@out=$$(mktemp -d); trap 'rm -rf "$$out"' EXIT; $(BUF) generate --output "$$out" && \
		diff -r src/generated "$$out/src/generated" || \
		{ echo "The TypeScript stubs are stale. Run: make -C clients/typescript stubs" >&2; exit 1; }

format: $(INSTALLED)
	$(BIN)/prettier --log-level warn --write src test '!src/generated'

build/test/player.js: $(INSTALLED) tsconfig.json $(shell find src test -name '*.ts')
	$(BIN)/tsc --noEmitOnError

$(INSTALLED): package-lock.json
	npm ci --ignore-scripts --no-audit --no-fund --loglevel error
