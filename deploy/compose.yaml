# export TOOLWAVE_TOKEN=$(openssl rand -hex 20) VALKEY_PASSWORD=$(openssl rand -hex 20)
# docker compose -f deploy/compose.yaml up --build
name: toolwave

x-toolwave: &toolwave
  build: {context: .., dockerfile: deploy/Dockerfile}
  read_only: true
  tmpfs: [/tmp, "/var/lib/toolwave:uid=10001,mode=700"]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  restart: unless-stopped
  # Longer than drain_timeout_ms.
  stop_grace_period: 45s
  depends_on:
    valkey: {condition: service_healthy}
    jaeger: {condition: service_started}
  environment:
    TOOLWAVE_TOKEN: ${TOOLWAVE_TOKEN:?make one with `openssl rand -hex 20`}
    # The ports are published on loopback only.
    TOOLWAVE_PLAINTEXT: "true"
    TOOLWAVE_VALKEY_URL: valkey://:${VALKEY_PASSWORD:?make one with `openssl rand -hex 20`}@valkey:6379
    OTEL_EXPORTER_OTLP_ENDPOINT: http://jaeger:4317
    # Jaeger takes only traces.
    OTEL_METRICS_EXPORTER: none

services:
  toolwave:
    <<: *toolwave
    ports: ["127.0.0.1:7471:7471"]

  proxy:
    <<: *toolwave
    profiles: [proxy]
    command: [proxy, --listen, "0.0.0.0:7472", --upstream, "${UPSTREAM:-http://host.docker.internal:8080}"]
    extra_hosts: ["host.docker.internal:host-gateway"]
    ports: ["127.0.0.1:7472:7472"]

  valkey:
    image: valkey/valkey:9.1
    command: [valkey-server, --requirepass, "${VALKEY_PASSWORD-}", --appendonly, "yes", --maxmemory-policy, noeviction]
    environment:
      VALKEYCLI_AUTH: ${VALKEY_PASSWORD-}
    healthcheck: {test: [CMD, valkey-cli, -e, dbsize], interval: 2s, retries: 30}
    restart: unless-stopped
    volumes: ["valkey:/data"]

  jaeger:
    image: jaegertracing/all-in-one:1.75.0
    environment:
      COLLECTOR_OTLP_GRPC_HOST_PORT: 0.0.0.0:4317
      MEMORY_MAX_TRACES: "100000"
    restart: unless-stopped
    ports: ["127.0.0.1:16686:16686", "127.0.0.1:4317:4317"]

volumes:
  valkey:
