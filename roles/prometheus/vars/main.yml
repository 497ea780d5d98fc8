---
# The server, also where a run with --limit adds a node.
_prometheus_hosts: >-
  {{ _rdma_targets | select('eq', _prometheus_wishes.monitoring_server or _rdma_cluster.controller) | list
     if _prometheus_wishes.prometheus_enabled else [] }}
# On loopback it needs no filter.
_prometheus_peers: >-
  {{ _prometheus_wishes.monitoring_networks + (_prometheus_wishes.prometheus_alertmanagers | map('split', ':') | map('first') | list)
     if _prometheus_wishes.monitoring_networks else [] }}
_prometheus_folder: /etc/rdma-launch/prometheus
_prometheus_wishes: "{{ _rdma_host.settings }}"
_prometheus_config:
  global:
    scrape_interval: "{{ _prometheus_wishes.monitoring_interval_s }}s"
    evaluation_interval: "{{ _prometheus_wishes.monitoring_interval_s }}s"
  rule_files: [rules/*.yml]
  alerting:
    alertmanagers:
      - static_configs: [{targets: "{{ _prometheus_wishes.prometheus_alertmanagers }}"}]
  scrape_configs:
    - job_name: rdma-launch
      file_sd_configs: [{files: [targets/*.json]}]
