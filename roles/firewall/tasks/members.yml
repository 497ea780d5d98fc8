---
- name: Open the cluster's ports to its members
  rdma_launch.cluster.firewall:
    # A member with `firewall_enabled: false` has no ports.
    state: "{{ 'present' if _rdma_cluster.members[item].ports else 'absent' }}"
    networks: "{{ _rdma_cluster.networks }}"
    ports: "{{ _rdma_cluster.members[item].ports + (['tcp/' ~ _firewall_grafana] if _firewall_grafana else []) }}"
    other_ports: "{{ _rdma_cluster.members | rdma_launch.cluster.monitoring_openings(item, _rdma_host.settings) }}"
  vars:
    _firewall_grafana: "{{ _rdma_cluster.monitoring[item].grafana | default(none) }}"
  delegate_to: "{{ item }}"
  loop: "{{ _rdma_targets }}"
  ignore_unreachable: "{{ _rdma_targets != [inventory_hostname] }}"
