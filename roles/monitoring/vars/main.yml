---
_monitoring_collects: "{{ _rdma_host.settings.monitoring_enabled and 'fabric' in _rdma_host.parts }}"
_monitoring_unwanted: >-
  {{ _rdma_host.facts.monitoring_in_place | reject('in', _rdma_monitoring)
     | reject('in', ['collector'] if _monitoring_collects else []) | map('extract', _monitoring_units) | list }}
_monitoring_units:
  collector: {service: rdma-launch-metrics, files: [rdma-launch-metrics.service]}
  node_exporter: {service: prometheus-node-exporter, files: [prometheus-node-exporter.service.d/rdma-launch.conf]}
  prometheus: {service: prometheus, files: [prometheus.service.d/rdma-launch-members.conf, prometheus.service.d/rdma-launch.conf]}
  grafana: {service: grafana-server, files: [grafana-server.service.d/rdma-launch.conf]}
_monitoring_export: "{{ _rdma_host.settings.monitoring_export_folder | realpath }}"
