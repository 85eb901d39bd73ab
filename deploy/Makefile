TOOLS := ../.components/cluster/lint/bin

.PHONY: lint

lint: ## Check the Dockerfile, the chart and the compose file
	../scripts/install-cluster.sh --lint
	../.venv/bin/hadolint Dockerfile
	$(TOOLS)/helm lint --strict --quiet helm/toolwave --set image.repository=toolwave,tls.plaintext=true
	TOOLWAVE_TOKEN=lint VALKEY_PASSWORD=lint $(TOOLS)/docker-compose --profile proxy config --quiet
