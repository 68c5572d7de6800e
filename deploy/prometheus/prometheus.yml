# Each machine runs: gpumond start --prometheus 0.0.0.0:9400
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gpumond # the rule GpumondDown goes by this name
    static_configs:
      - targets: [node1:9400, node2:9400]
