# These are the chart's default values. docs/deployment.md has the steps, and deploy/examples/helm-values.yaml is a
# farm of three platforms.

imagePullSecrets: []

server:
  # Build this image from deploy/Dockerfile, and push it to your registry.
  image: headroom:0.1.0
  # More than one replica needs the `shared` settings.
  replicas: 1
  resources:
    requests: { cpu: "1", memory: 1Gi }
  # This volume holds the store, or each server's cache if `shared` is set. Headroom fills four fifths of it.
  storage: { gibibytes: 100, className: "" }
  # This value names a Secret of type kubernetes.io/tls. Its certificate must name the Service and localhost, and its
  # ca.crt must hold the certificate's signer.
  # If it is empty, the farm makes its own certificates.
  tlsSecret: ""
  # If this is true, the server accepts tokens without TLS, as it must behind an ingress or in a mesh that encrypts.
  allowPlaintext: false
  # This TOML goes into the server's config file. The chart adds a table for each entry of `pools`.
  config: |
    [scheduler]
    # These times are long enough for a new node to start, and for workers to leave a server that has frozen.
    pool-wait = "15m"
    worker-timeout = "30s"
  service: { type: ClusterIP, port: 8980, annotations: {} }
  # Use these annotations to give the server a cloud role that can reach the bucket.
  serviceAccountAnnotations: {}
  nodeSelector: {}
  tolerations: []

shared:
  # Set both for a shared store, to values such as postgresql://headroom@db/farm and s3://builds/headroom.
  database: ""
  bucket: ""
  bucketSize: 1TiB
  s3Endpoint: ""
  s3Region: ""
  # The keys of this Secret become the server's variables: PGPASSWORD, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.
  secret: ""

# The key `token` of this Secret must hold a token with the role worker for every pool. Workers start once it exists.
workerTokenSecret: headroom-workers

# Each pool has these values, unless its entry in `pools` overrides them.
poolDefaults:
  # Actions use this image's compilers.
  image: headroom-worker:0.1.0
  replicas: 1
  cores: 4
  memoryGibibytes: 16
  diskGibibytes: 40
  # Each worker requests these devices, such as { nvidia.com/gpu: 1 } or { google.com/tpu: 4 }.
  devices: {}
  nodeSelector: {}
  tolerations: []
  runtimeClassName: ""
  # The sandbox needs user namespaces for pods, or a hostPath volume in a pool with devices. Without the sandbox, any
  # action can read the workers' token.
  sandbox: true
  # Actions have this long to finish when a pod is deleted. Actions that take longer run again elsewhere.
  drainSeconds: 600
  # These flags are added to `headroom worker`.
  args: []
  # This TOML goes into the pool's table in the server's config file.
  config: ""
  # If this is above 0, KEDA scales the pool between `replicas` and this number.
  maxReplicas: 0

# Each entry is a pool of workers. Set `default: null` to have no default pool.
pools:
  default: { replicas: 1 }

prometheus:
  # KEDA reads the farm's metrics from the Prometheus at this URL.
  url: ""
  # With the Prometheus Operator, name a Secret whose key `token` has the role read. The chart then adds a PodMonitor.
  # If the farm makes its own certificates, the key `ca.crt` must hold what `headroom ca-cert` prints.
  tokenSecret: ""
  labels: {}
