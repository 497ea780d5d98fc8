---
# Prometheus takes these up without a restart.
- name: List the hosts to scrape
  rdma_launch.cluster.component:
    name: prometheus-targets
    files:
      - path: "{{ _prometheus_folder }}/targets/rdma-launch.json"
        content: "{{ _rdma_cluster.members | rdma_launch.cluster.scrape_targets(_prometheus_wishes.node_exporter_port) | to_nice_json }}\n"
  delegate_to: "{{ item }}"
  loop: "{{ _prometheus_hosts }}"
  ignore_unreachable: "{{ _rdma_targets != [inventory_hostname] }}"

# systemd's filter works in both directions.
- name: Let a Prometheus that is open to others reach those hosts
  rdma_launch.cluster.component:
    name: prometheus-members
    files:
      - path: /etc/systemd/system/prometheus.service.d/rdma-launch-members.conf
        content: |
          [Service]
          {% for member in _rdma_cluster.members.values() %}
          IPAddressAllow={{ member.address }}
          {% endfor %}
    services: [{name: prometheus, state: unchanged}]
  delegate_to: "{{ item }}"
  loop: "{{ _prometheus_hosts if _prometheus_wishes.monitoring_networks else [] }}"
  ignore_unreachable: "{{ _rdma_targets != [inventory_hostname] }}"
