---
- name: Serve the time to the members
  ansible.builtin.import_tasks: configure.yml
  vars:
    _time_sync_hosts: "{{ _rdma_controller_target }}"
