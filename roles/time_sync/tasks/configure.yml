---
- name: Keep the clocks together
  rdma_launch.cluster.component:
    name: time
    packages: "{{ _rdma_packages_by_family[_time_sync_family].time }}"
    sources: "{{ _rdma_sources }}"
    files:
      - path: "{{ _time_sync_chrony[_time_sync_family].file }}"
        block: "{{ lookup('ansible.builtin.template', 'chrony.conf.j2') }}"
    services:
      - name: "{{ _time_sync_chrony[_time_sync_family].service }}"
  vars:
    _time_sync_family: "{{ _rdma_cluster.members[item].family }}"
  delegate_to: "{{ item }}"
  loop: "{{ _time_sync_hosts if _rdma_host.settings.time_sync_enabled else [] }}"
