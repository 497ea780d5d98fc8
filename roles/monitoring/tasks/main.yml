---
- name: Stop the services that are no longer wanted
  rdma_launch.cluster.component:
    name: monitoring-off
    services: [{name: "{{ item.service }}", state: stopped}]
  loop: "{{ _monitoring_unwanted }}"

- name: Remove their units
  rdma_launch.cluster.component:
    name: monitoring-off
    files: [{path: "/etc/systemd/system/{{ item }}", state: absent}]
  loop: "{{ _monitoring_unwanted | map(attribute='files') | flatten }}"

- name: Run the collector
  rdma_launch.cluster.component:
    name: collector
    files:
      - path: /etc/systemd/system/rdma-launch-metrics.service
        content: "{{ lookup('ansible.builtin.template', 'rdma-launch-metrics.service.j2') }}"
    services: [{name: rdma-launch-metrics}]
  when: _monitoring_collects

- name: Write the files for the site's own Prometheus and Grafana
  when:
    - _rdma_host.settings.monitoring_enabled and not _rdma_host.settings.grafana_enabled
    - inventory_hostname == ansible_play_hosts[0]
  delegate_to: localhost
  become: false
  vars:
    ansible_become: false
    ansible_python_interpreter: "{{ ansible_playbook_python }}"
  block:
    - name: Write the rules and the dashboards
      ansible.builtin.copy: {src: "{{ role_path }}/files/", dest: "{{ _monitoring_export }}/", mode: "0644", directory_mode: "0755"}
      diff: false

    - name: Write the targets
      ansible.builtin.copy:
        content: "{{ _rdma_cluster.members | rdma_launch.cluster.scrape_targets(_rdma_host.settings.node_exporter_port) | to_nice_json }}\n"
        dest: "{{ _monitoring_export }}/targets.json"
        mode: "0644"
