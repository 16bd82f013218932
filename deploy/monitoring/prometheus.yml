# A whole Prometheus configuration. The alerts and the dashboard rely on these two job names.
global:
  scrape_interval: 30s
  evaluation_interval: 30s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fedge-coordinator
    static_configs:
      - targets: ["127.0.0.1:9743"]

  # Optional: the devices that Prometheus can reach. The coordinator's metrics cover the fleet without them.
  - job_name: fedge-agent
    static_configs:
      - targets: ["127.0.0.1:9744"]
