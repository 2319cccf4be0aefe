# Above 1, the replicas need Redis: see `redis`.
replicaCount: 1

image:
  # No image is published. Build the Dockerfile, push it, and name it here.
  repository: kvrouter
  # Default: the chart's appVersion.
  tag: ""
  # As sha256:..., in place of the tag.
  digest: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Default: RELEASE-kvrouter, or just kvrouter for a release of that name.
fullnameOverride: ""
# For every object and Pod of the chart.
commonLabels: {}

discovery:
  # The engines' Pods, as for `kubectl get pods -l`. For example: app=vllm
  podSelector: ""
  # Or the name of your own InferencePool, which gives both the selector and the HTTP ports.
  pool: ""
  # Where those Pods run. Default: the release's namespace.
  namespace: ""
  # Their HTTP port. A Pod's kvrouter.io/port annotation overrides it.
  port: 8000
  # Their ZeroMQ ports. Needed only before vLLM 0.32 and SGLang 0.5.16, which cannot name them.
  eventsPort: null
  replayPort: null
  # NAME:PORT of a headless Service. It needs no Role, but sees no annotations.
  dns: ""

# Serves as the endpoint picker of a Gateway API InferencePool, at the Service RELEASE-kvrouter-picker.
picker:
  enabled: false
  # Envoy's ext_proc, and gRPC health.
  port: 9002
  # gRPC health alone, in plaintext.
  healthPort: 9003
  # Most gateways expect TLS, and do not verify the certificate.
  tls: true
  # The InferencePool that the chart makes, under the release's full name. It needs the CRD.
  # For a pool of your own, leave this empty and set `discovery.pool`.
  pool:
    # The engines' Pods, in the release's namespace. For example: {app: vllm}
    matchLabels: {}
    # Their HTTP ports, each one a worker. Default: `discovery.port`.
    targetPorts: []
    # With FailOpen, a gateway without a picker may let a client name its own destination.
    failureMode: FailClose
    annotations: {}

# Fixed workers: URLs, or objects as for POST /v1/workers. Their key goes in `keys.worker`.
workers: []

# The router's other settings, by their names in its configuration file. For example:
#   policy: balanced
#   tokenizer: Qwen/Qwen3-0.6B
config:
  log_format: json

# These reach the router through a Secret.
keys:
  # Opens the dashboard and the worker routes. Default: generated once, and kept across upgrades.
  admin: ""
  # Clients' bearer key. Without one, or a tenant's, any Pod may send requests, and the chart
  # refuses to publish the router outside the cluster.
  api: ""
  # Guards pushed events. Without one, they need the admin key.
  ingest: ""
  # The engines' --api-key. Needs `api` too.
  worker: ""
  # For the tokenizers of gated models.
  huggingFace: ""
  # Your own Secret, in place of all the above. It must hold admin-key, and may hold api-key,
  # ingest-key, worker-key and hf-token.
  existingSecret: ""

# Teams with their own keys, shares and caches; see docs/tenants.md. They are mounted from a
# Secret, and a change reaches the routers without a restart.
tenants:
  # For example: [{name: search, keys: [KEY], weight: 3, cache_salt: SECRET}]
  list: []
  # Or your own Secret, with the file under the key tenants.yaml.
  existingSecret: ""

# The chart refuses these two set-ups unless you ask for them here.
insecure:
  # An Ingress, or a Service that is not ClusterIP, although clients need no key. It suits only a
  # router that is behind your own authentication.
  publishWithoutKey: false
  # Tenants behind a picker, or `tenant_header` with no client key, and no `networkPolicy.from`.
  # Any Pod could then act as any tenant, or read its salt.
  tenantsOpenToAnyPod: false

# Replicas share workers, load and snapshots through Redis. Choose at most one of the three.
# Without Redis, drains and registrations are kept in an emptyDir, which lasts as long as the Pod.
redis:
  # An outside Redis, as redis://:PASSWORD@HOST:6379/0. Stored in the chart's Secret.
  url: ""
  # Or your own Secret, with that URL under the key redis-url.
  existingSecret: ""
  # Or one small Redis with a generated password and no disk.
  bundled:
    enabled: false
    image: redis:8.2
    # Keep it well below the memory limit.
    maxMemory: 768mb
    resources:
      requests: {cpu: 50m, memory: 128Mi}
      limits: {memory: 1Gi}
    podSecurityContext:
      runAsNonRoot: true
      runAsUser: 999
      runAsGroup: 999
      seccompProfile: {type: RuntimeDefault}
    nodeSelector: {}
    tolerations: []

# The Pod's grace period is the sum of these two, plus 10 seconds.
shutdown:
  # A terminating Pod serves on for this long, while Services and ingresses stop sending to it.
  preStopSeconds: 10
  # Then running streams have this long to finish.
  drainSeconds: 120

# Where the container listens. Use "::" in an IPv6 cluster.
listen:
  host: 0.0.0.0
  port: 8080

tls:
  # A Secret with tls.crt and tls.key, to serve HTTPS in place of HTTP. Renewals need no restart.
  existingSecret: ""

service:
  type: ClusterIP
  port: 8080
  annotations: {}

serviceAccount:
  create: true
  # Default: the release's full name. Required if `create` is false.
  name: ""
  annotations: {}

rbac:
  # A Role that reads Pods, and the InferencePool, in the engines' namespace. Made only if needed.
  create: true

# The router uses one core. Its index may take half of the memory limit.
resources:
  requests: {cpu: 500m, memory: 1Gi}
  limits: {memory: 2Gi}

# Downloaded tokenizers live in an emptyDir of this size.
tokenizerCache:
  sizeLimit: 1Gi

strategy:
  type: RollingUpdate
  # Ignored for Recreate.
  rollingUpdate: {maxSurge: 1, maxUnavailable: 0}

podDisruptionBudget:
  enabled: true
  maxUnavailable: 1

# Replaces `replicaCount`, and needs Redis.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 6
  # Percent of the CPU request.
  targetCPUUtilizationPercentage: 80

ingress:
  enabled: false
  className: ""
  # Turn off response buffering, and raise the read timeout and body limit, in your controller's way.
  annotations: {}
  host: ""
  # "/" would also publish the dashboard, and the part of /metrics that takes no key.
  paths: [/v1]
  # Set it to serve TLS for `host`.
  tlsSecretName: ""

networkPolicy:
  # Limits who reaches the router, and keeps the bundled Redis to the router.
  enabled: false
  # NetworkPolicy peers that may call the router and its picker, such as a gateway. Empty: anyone.
  from: []
  # Peers that may reach `monitoring.port`, such as Prometheus. Default: `from`.
  metricsFrom: []
  # Engines publish prompts' tokens on their event ports, to whoever connects. Name the engines'
  # Pods here to close all but `openPorts` to everyone except the router and each other.
  workers:
    matchLabels: {}
    # Default: `picker.pool.targetPorts`, or else `discovery.port`.
    openPorts: []

monitoring:
  # Serves every series, tenants' too, in plain HTTP with no key, at the Service RELEASE-kvrouter-metrics.
  # Default: 9090 with the ServiceMonitor, and otherwise closed.
  port: null
  # These two need the Prometheus Operator. `labels` are those that your Prometheus selects by.
  serviceMonitor:
    enabled: false
    interval: 15s
    labels: {}
  rules:
    enabled: false
    labels: {}
    # KvrouterSlowFirstToken fires when the 95th percentile stays above this.
    firstTokenSeconds: 10
  # A ConfigMap for Grafana's dashboard sidecar.
  dashboard:
    enabled: false
    labels: {grafana_dashboard: "1"}

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  seccompProfile: {type: RuntimeDefault}

# For every container of the chart.
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}

# The rest goes into the router's Pods as written.
podAnnotations: {}
podLabels: {}
extraEnv: []
envFrom: []
initContainers: []
# With `autoscaling`, give each a CPU request.
extraContainers: []
extraVolumes: []
extraVolumeMounts: []
nodeSelector: {}
tolerations: []
# Default: replicas prefer different nodes.
affinity: {}
topologySpreadConstraints: []
priorityClassName: ""
