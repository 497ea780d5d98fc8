---
- name: Add the repository that has node_exporter and Prometheus
  ansible.builtin.import_role: {name: rdma_launch.cluster.rdma, tasks_from: epel}
  when: _rdma_monitoring | length > 0

- name: Warn that node_exporter is open to the cluster's subnets
  ansible.builtin.debug:
    msg: >-
      Your Prometheus is not named, so any host on the cluster's subnets can read users and jobs from node_exporter.
      Put its address in `monitoring_networks`.
  when: inventory_hostname == ansible_play_hosts[0] and _rdma_host.settings | rdma_launch.cluster.scraper_is_unknown

- name: Run node_exporter
  rdma_launch.cluster.component:
    name: node-exporter
    packages: "{{ _rdma_packages.node_exporter }}"
    sources: "{{ _rdma_sources }}"
    files:
      - path: /etc/systemd/system/prometheus-node-exporter.service.d/rdma-launch.conf
        content: |
          {{ ([_rdma_host.address] + (_rdma_cluster.members | rdma_launch.cluster.scrapers(_rdma_host.settings))) | rdma_launch.cluster.fenced_unit }}
          ExecStart=
          ExecStart=/usr/bin/prometheus-node-exporter \
              --web.listen-address={{ _rdma_host.address }}:{{ _rdma_monitoring.node_exporter }} \
              {{ '--collector.textfile.directory=' ~ _rdma_host.settings.monitoring_textfile_folder
                 if 'fabric' in _rdma_host.parts else '--no-collector.textfile' }}
    services: [{name: prometheus-node-exporter}]
  when: "'node_exporter' in _rdma_monitoring"
