# Scrapes a fleet at fixed addresses:  prometheus --config.file launch/monitoring/prometheus.yaml
# The alerts and the dashboard need one job for each fleet, and the `side` of each target.
global: {scrape_interval: 15s, evaluation_interval: 15s}
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: nixl-connector
    honor_labels: true # Some of the router's series have a `side` of their own.
    static_configs:
      - {labels: {side: prefill}, targets: ["10.0.0.1:8100"]}
      - {labels: {side: decode}, targets: ["10.0.0.2:8200"]}
      - {labels: {side: router}, targets: ["localhost:8000"]}
