groups:
  - name: headroom
    rules:
      - alert: HeadroomDown
        expr: up{job="headroom"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "Prometheus cannot scrape {{ $labels.instance }}."
          description: Check that the server runs, and that the token for Prometheus has not expired.
      - alert: HeadroomNoScheduler
        expr: max without (instance, pod) (headroom_scheduler) == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: No server is the scheduler.
          description: They cannot reach PostgreSQL. /readyz on any of them says why.
      - alert: HeadroomSlurmFailing
        expr: headroom_slurm_failing > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Slurm gives pool {{ $labels.pool }} no workers."
          description: headroom status has the error.
      - alert: HeadroomNoWorker
        expr: headroom_queued_actions{cause="worker"} > 0
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Actions in pool {{ $labels.pool }} have no worker."
          description: They fail once pool-wait has passed. Start a worker, or see why it left with headroom status.
      - alert: HeadroomWorkerQuarantined
        expr: avg_over_time(headroom_workers{state="quarantined"}[10m]) > 0.5
        labels: { severity: warning }
        annotations:
          summary: "A worker in pool {{ $labels.pool }} keeps failing."
          description: headroom status gives its last fault.
      - alert: HeadroomShortOfMemory
        expr: avg_over_time((headroom_queued_actions{cause="memory"} > bool 0)[1h:1m]) > 0.5
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} has idle cores for lack of memory."
          description: The Advice page gives the size of worker that would end this.
      - alert: HeadroomEvictionsWasteWork
        expr: >-
          sum without (outcome) (increase(headroom_run_seconds_total{outcome="evicted"}[1h]))
          > 600 + 0.1 * sum without (outcome) (increase(headroom_run_seconds_total[1h]))
        labels: { severity: warning }
        annotations:
          summary: "Evictions throw away over a tenth of the work in pool {{ $labels.pool }}."
          description: Look for other programs that take memory on its workers, or add a larger one.
      - alert: HeadroomRunsLost
        expr: increase(headroom_runs_total{outcome="lost"}[30m]) > 20
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} is losing runs."
          description: Its workers are dying, being stopped or losing their network. See the log of the server.
      - alert: HeadroomStoreTooSmall
        expr: increase(headroom_store_early_evictions_total[30m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The store evicts blobs that builds may still need."
          description: Raise max-size, or the quota of the instance.
      - alert: HeadroomErrors
        expr: sum without (service, code) (rate(headroom_requests_total{code=~"INTERNAL|UNAVAILABLE|RESOURCE_EXHAUSTED"}[5m])) > 0.1
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is failing requests."
          description: Its disk may be full or damaged, or a limit too low. See its log.
