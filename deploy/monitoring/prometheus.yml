# This file is an example config for Prometheus. Leave out `authorization` if the server has no --auth, and `scheme`
# and `tls_config` if it has no TLS.
rule_files: [alerts.yml]

scrape_configs:
  - job_name: headroom
    scrape_interval: 15s
    scheme: https
    tls_config:
      # Make this file with: headroom ca-cert >farm-ca.pem
      ca_file: farm-ca.pem
    authorization:
      # Make this file with: headroom token create prometheus --role read --output prometheus.token
      credentials_file: prometheus.token
    static_configs:
      - targets: ["head-node:8980"]
