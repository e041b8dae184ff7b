# These values make a farm of three servers and three platforms. Install it with:
#   helm install headroom deploy/helm -f deploy/examples/helm-values.yaml

server:
  image: example.com/headroom:0.1.0
  replicas: 3
  tlsSecret: headroom-tls

shared:
  database: postgresql://headroom@postgres/farm?sslmode=require
  bucket: s3://builds/headroom
  s3Region: eu-west-1
  secret: headroom-store

prometheus:
  url: http://prometheus-operated.monitoring:9090
  tokenSecret: headroom-prometheus

pools:
  default: null
  power9:
    # This image is your own, with its old glibc, and with `headroom-worker` from `make dist` as its entry point.
    image: example.com/builder-ppc64le:1
    replicas: 2
    cores: 32
    memoryGibibytes: 120
    nodeSelector: { kubernetes.io/arch: ppc64le }
    config: facts = { arch = "ppc64le" }
  cuda:
    image: example.com/builder-cuda:1
    replicas: 0
    maxReplicas: 20
    cores: 16
    memoryGibibytes: 60
    devices: { nvidia.com/gpu: 1 }
    tolerations: [{ key: nvidia.com/gpu, operator: Exists }]
    args: [--env=PATH, --env=LD_LIBRARY_PATH]
  tpu:
    image: example.com/headroom-worker:0.1.0
    replicas: 0
    maxReplicas: 4
    devices: { google.com/tpu: 4 }
    nodeSelector: { cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice, cloud.google.com/gke-tpu-topology: 2x2 }
