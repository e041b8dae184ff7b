# docs/deployment.md has the steps. deploy/examples/helm-values.yaml is a farm of three platforms.

imagePullSecrets: []

server:
  # Build it from deploy/Dockerfile, and push it to your registry.
  image: headroom:0.1.0
  # More than one takes `shared`.
  replicas: 1
  resources:
    requests: { cpu: "1", memory: 1Gi }
  # The store, or with `shared` each server's cache. Headroom fills four fifths of it.
  storage: { gibibytes: 100, className: "" }
  # A Secret of type kubernetes.io/tls. Its certificate must name the Service and localhost, and ca.crt must hold its signer.
  # With none, the farm makes its own certificates.
  tlsSecret: ""
  # Take tokens with no TLS, as behind an ingress or in a mesh that does the encrypting.
  allowPlaintext: false
  # More of the config file, as TOML. Pools are added from `pools`.
  config: |
    [scheduler]
    # Long enough for a new node to start, and for workers to leave a server that has frozen.
    pool-wait = "15m"
    worker-timeout = "30s"
  service: { type: ClusterIP, port: 8980, annotations: {} }
  # For a role that reaches the bucket.
  serviceAccountAnnotations: {}
  nodeSelector: {}
  tolerations: []

shared:
  # Such as postgresql://headroom@db/farm, and s3://builds/headroom.
  database: ""
  bucket: ""
  bucketSize: 1TiB
  s3Endpoint: ""
  s3Region: ""
  # A Secret whose keys become variables: PGPASSWORD, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""

# A Secret whose key `token` has the role worker for every pool. Workers start once it exists.
workerTokenSecret: headroom-workers

# What a pool has unless it says otherwise.
poolDefaults:
  # Actions use this image's compilers.
  image: headroom-worker:0.1.0
  replicas: 1
  cores: 4
  memoryGibibytes: 16
  diskGibibytes: 40
  # Such as { nvidia.com/gpu: 1 } or { google.com/tpu: 4 }.
  devices: {}
  nodeSelector: {}
  tolerations: []
  runtimeClassName: ""
  # It takes user namespaces for pods, or a hostPath volume in a pool with devices. Without it, any action can read the workers' token.
  sandbox: true
  # How long actions have to finish when a pod is deleted. The rest run elsewhere.
  drainSeconds: 600
  # More flags for `headroom worker`.
  args: []
  # More keys for this pool's table in the server's config, as TOML.
  config: ""
  # Above 0, KEDA scales the pool between `replicas` and this.
  maxReplicas: 0

# Set `default: null` to do without that one.
pools:
  default: { replicas: 1 }

prometheus:
  # Where KEDA reads the farm's metrics.
  url: ""
  # With the Prometheus Operator: a Secret whose key `token` has the role read. It adds a PodMonitor.
  # If the farm makes its own certificates, the key `ca.crt` must hold what `headroom ca-cert` prints.
  tokenSecret: ""
  labels: {}
