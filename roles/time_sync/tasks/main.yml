---
- name: Set up the controller first, so that it answers each node that starts
  ansible.builtin.import_tasks: members.yml

- name: Follow the controller's clock
  ansible.builtin.import_tasks: configure.yml
  vars:
    _time_sync_hosts: "{{ [inventory_hostname] | reject('eq', _rdma_cluster.controller) | list }}"
