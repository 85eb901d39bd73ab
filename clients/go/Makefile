BUF := ../../.venv/bin/buf
EXAMPLE := ../../examples/go

.PHONY: stubs lint player

stubs: ## Regenerate toolwavepb from protos/
	$(BUF) generate

lint: ## Check the format, vet, look for outdated idioms, and check that the stubs and module files are current
	gofmt -d . $(EXAMPLE)
	go vet ./...
	go -C $(EXAMPLE) vet ./...
	go fix -diff ./...
	go -C $(EXAMPLE) fix -diff ./...
	go mod tidy -diff
	go -C $(EXAMPLE) mod tidy -diff
	@out=$$(mktemp -d) && trap 'rm -rf "$$out"' EXIT && $(BUF) generate --output "$$out" && \
		{ diff -r toolwavepb "$$out/toolwavepb" || \
		{ echo "The Go stubs are stale. Run: make -C clients/go stubs" >&2; exit 1; }; }

player: ## Build the programs that the tests and benchmarks run
	go build -o ../../.components/bin/ ./internal/cmd/...
