# Run these tests with `promtool test rules alerts_test.yml`. Each alert must fire for the pool or server "ill", and
# none for "well".
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="headroom", instance="ill"}', values: 0+0x70 }
      - { series: 'up{job="headroom", instance="well"}', values: 1+0x70 }
      - { series: 'headroom_queued_actions{pool="ill", cause="worker"}', values: 3+0x70 }
      - { series: 'headroom_queued_actions{pool="ill", cause="memory"}', values: 9+0x70 }
      - { series: 'headroom_queued_actions{pool="well", cause="cores"}', values: 90+0x70 }
      - { series: 'headroom_queued_actions{pool="well", cause="memory"}', values: 0+0x60 50+0x9 }
      - { series: 'headroom_workers{pool="ill", state="quarantined"}', values: 1+0x70 }
      - { series: 'headroom_workers{pool="well", state="quarantined"}', values: 0+0x68 1 0 }
      - { series: 'headroom_run_seconds_total{pool="ill", outcome="evicted"}', values: 0+100x70 }
      - { series: 'headroom_run_seconds_total{pool="ill", outcome="finished"}', values: 0+300x70 }
      - { series: 'headroom_run_seconds_total{pool="well", outcome="evicted"}', values: 0+20x70 }
      - { series: 'headroom_run_seconds_total{pool="well", outcome="finished"}', values: 0+300x70 }
      - { series: 'headroom_runs_total{pool="ill", outcome="lost"}', values: 0+2x70 }
      - { series: 'headroom_runs_total{pool="well", outcome="lost"}', values: 0+0x60 8+0x9 }
      - { series: 'headroom_store_early_evictions_total{instance="ill"}', values: 0+5x70 }
      - { series: 'headroom_store_early_evictions_total{instance="well"}', values: 7+0x70 }
      - { series: 'headroom_requests_total{instance="ill", service="ByteStream", code="INTERNAL"}', values: 0+60x70 }
      - { series: 'headroom_requests_total{instance="well", service="ActionCache", code="NOT_FOUND"}', values: 0+600x70 }
      - { series: 'headroom_slurm_failing{pool="ill"}', values: 1+0x70 }
      - { series: 'headroom_slurm_failing{pool="well"}', values: 0+0x60 1+0x4 0+0x4 }
      - { series: 'headroom_scheduler{pool="ill", instance="a"}', values: 0+0x70 }
      - { series: 'headroom_scheduler{pool="well", instance="a"}', values: 0+0x70 }
      - { series: 'headroom_scheduler{pool="well", instance="b"}', values: 1+0x70 }
    promql_expr_test:
      - expr: count(count by (alertname) (ALERTS{alertstate="firing", pool="ill"} or ALERTS{alertstate="firing", instance="ill"}))
        eval_time: 70m
        exp_samples: [{ labels: "{}", value: 10 }]
      - expr: ALERTS{pool="well"} or ALERTS{instance="well"}
        eval_time: 70m
        exp_samples: []
