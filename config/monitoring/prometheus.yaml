# Scrapes three nodes whose apilane.toml has `metrics = "0.0.0.0:6447"`.
global:
  evaluation_interval: 15s
rule_files:
  - alerts.yaml
scrape_configs:
  - job_name: apilane # alerts.yaml and dashboard.json select by this name
    scrape_interval: 15s
    static_configs:
      - targets: ["192.0.2.11:6447", "192.0.2.12:6447", "192.0.2.13:6447"]
