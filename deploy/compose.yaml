# This file runs a server and two workers on one host. docs/deployment.md has the steps.
name: headroom

services:
  server:
    image: headroom:0.1.0
    build: { context: .., dockerfile: deploy/Dockerfile, target: server }
    command: [--auth, "--listen=0.0.0.0:8980", --max-size=50GiB]
    ports: ["127.0.0.1:8980:8980"]
    volumes: ["data:/data"]
    restart: unless-stopped

  worker:
    image: headroom-worker:0.1.0
    build: { context: .., dockerfile: deploy/Dockerfile, target: worker }
    command: ["--server=grpcs://server:8980", --token-file=/run/secrets/worker-token, --slots=4, --drain-timeout=5m]
    secrets: [worker-token]
    volumes: [/work]
    # The sandbox makes namespaces and mounts /proc, which the usual profiles forbid.
    security_opt: [seccomp=unconfined, apparmor=unconfined, systempaths=unconfined]
    stop_grace_period: 5m15s
    restart: on-failure
    deploy:
      replicas: 2
      # A worker takes its capacity from this memory limit.
      resources: { limits: { memory: 8G } }

secrets:
  worker-token: { environment: WORKER_TOKEN }

volumes:
  data:
