---
_grafana_url: "{{ grafana_repository or ('https://rpm.grafana.com' if _rdma_host.family == 'redhat' else 'https://apt.grafana.com') }}"
_grafana_repository:
  url: "{{ _grafana_url }}"
  key: "{{ grafana_key or _grafana_url.rstrip('/') ~ '/gpg.key' }}"
  fingerprints: "{{ _rdma_host.settings.grafana_key_fingerprints }}"
  suite: stable
  components: main

_grafana_dashboards: /etc/grafana/rdma-launch
_grafana_data_sources:
  apiVersion: 1
  datasources:
    - name: rdma-launch
      uid: rdma-launch
      type: prometheus
      access: proxy
      url: "http://{{ _rdma_host.member | rdma_launch.cluster.prometheus_address(_rdma_host.settings) }}:{{ _rdma_host.settings.prometheus_port }}"
      jsonData: {timeInterval: "{{ _rdma_host.settings.monitoring_interval_s }}s"}
_grafana_providers:
  apiVersion: 1
  providers:
    - {name: rdma-launch, folder: RDMA, type: file, options: {path: "{{ _grafana_dashboards }}"}}
