image:
  # Required: where you pushed the image of deploy/Dockerfile.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # Names of Secrets.
  pullSecrets: []

# Required: either secretName or plaintext.
tls:
  # A Secret with tls.crt, tls.key and ca.crt, for the names of the Services.
  secretName: ""
  # Also require a client certificate from ca.crt. The dispatcher presents tls.crt as its own.
  mutual: false
  # Tokens and data cross the pod network unencrypted, unless a mesh encrypts it.
  plaintext: false

auth:
  # A Secret with `tokens`, lines of PRINCIPAL TOKEN, and `dispatcher-token`, which `tokens` must
  # list for the principal toolwave-dispatcher. By default the chart makes one, and keeps it.
  existingSecret: ""

# Keys of toolwave.toml, for all the services. Each service's own `settings` override them.
settings: {}

dispatcher:
  replicas: 3
  # How long a pod that is stopping gives its open work. It exits as soon as that is done.
  drainTimeoutMs: 180000
  # A volume source for the built-in tools, such as {persistentVolumeClaim: {claimName: work}}.
  # With none, there are only the clients' tools. `settings.allow` adds write, shell and web.
  workspace: null
  settings: {}
  # More variables, as in a container's `env`.
  env: []
  resources:
    requests: {cpu: 250m, memory: 256Mi}
    limits: {memory: 2Gi}
  # A process uses about one core, so the target is a quantity, not a share of the request.
  autoscaling: {enabled: false, minReplicas: 3, maxReplicas: 20, targetCpu: 600m}

budget:
  replicas: 2
  drainTimeoutMs: 25000
  settings: {}
  env: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 10, targetCpu: 600m}

proxy:
  # The model backend's URL. With none, there is no proxy.
  upstream: ""
  replicas: 2
  drainTimeoutMs: 600000
  settings: {}
  env: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 10, targetCpu: 600m}

# How long a pod that is stopping still serves, while the Services forget it.
preStopSeconds: 5

valkey:
  # A Secret whose `url` is valkey://[:PASSWORD@]HOST:PORT, or valkeys:// for TLS. With it, no
  # Valkey is bundled, and the other keys here are unused.
  externalSecret: ""
  # A Secret whose `password` has only letters and digits. By default the chart makes one.
  passwordSecret: ""
  image: valkey/valkey:9.1
  # Past this, Valkey refuses writes. Rewriting its log can take as much again.
  maxmemory: 3gb
  storage:
    size: 10Gi
    # By default, the cluster's default class.
    className: ""
  resources:
    requests: {cpu: 100m, memory: 512Mi}
    limits: {memory: 6Gi}

# Prometheus metrics on port 9464, with no token, and the prometheus.io annotations.
metrics:
  enabled: true

tracing:
  # An OTLP collector, such as http://jaeger.observability:4317.
  endpoint: ""
  protocol: grpc

networkPolicy:
  enabled: true
  # Peers that may call the services, and those that may read metrics. By default, this namespace.
  clients: [{podSelector: {}}]
  scrapers: [{podSelector: {}}]
  # With a list of egress rules, even an empty one, the services reach only those, DNS and each
  # other. By default they reach everything.
  egress: null

podAnnotations: {}
nodeSelector: {}
tolerations: []
