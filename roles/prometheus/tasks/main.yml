---
- name: Tell Prometheus of the members
  ansible.builtin.import_tasks: members.yml

- name: Install, configure and start Prometheus
  rdma_launch.cluster.component:
    name: prometheus
    packages: "{{ _rdma_packages_by_family[_rdma_cluster.members[item].family].prometheus }}"
    sources: "{{ _rdma_sources }}"
    files:
      - path: "{{ _prometheus_folder }}/prometheus.yml"
        content: "{{ _prometheus_config | to_nice_yaml(indent=2) }}"
      - path: "{{ _prometheus_folder }}/rules/rdma-launch.yml"
        content: "{{ lookup('ansible.builtin.file', role_path ~ '/../monitoring/files/rules.yml') }}\n"
      - path: /etc/systemd/system/prometheus.service.d/rdma-launch-members.conf
        state: absent
        when: "{{ not _prometheus_wishes.monitoring_networks }}"
      - path: /etc/systemd/system/prometheus.service.d/rdma-launch.conf
        content: |
          {{ _prometheus_peers | rdma_launch.cluster.fenced_unit }}
          ExecStart=
          ExecStart=/usr/bin/prometheus --config.file={{ _prometheus_folder }}/prometheus.yml \
              --web.listen-address={{ _prometheus_address }}:{{ _prometheus_wishes.prometheus_port }} \
              --storage.tsdb.path=/var/lib/prometheus/rdma-launch \
              --storage.tsdb.retention.time={{ _prometheus_wishes.prometheus_retention }}
    services: [{name: prometheus}]
  vars:
    _prometheus_address: "{{ _rdma_cluster.members[item] | rdma_launch.cluster.prometheus_address(_prometheus_wishes) }}"
  delegate_to: "{{ item }}"
  loop: "{{ _prometheus_hosts }}"
  ignore_unreachable: "{{ _rdma_targets | length > 1 }}"
  register: _prometheus_set_up

- name: Wait until Prometheus listens
  ansible.builtin.wait_for:
    host: "{{ _rdma_host.member | rdma_launch.cluster.prometheus_address(_prometheus_wishes) }}"
    port: "{{ _prometheus_wishes.prometheus_port }}"
    msg: Prometheus has not come up. See `journalctl -u prometheus`.
  when: "'prometheus' in _rdma_monitoring and _prometheus_set_up.changed and not ansible_check_mode"
