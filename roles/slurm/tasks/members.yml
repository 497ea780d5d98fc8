---
- name: Close what is to go, and check the jobs once more
  ansible.builtin.import_role: {name: rdma_launch.cluster.rdma, tasks_from: guard}
  vars:
    _rdma_closing: true

- name: Set up the controller first, so that it knows each node that starts
  ansible.builtin.import_tasks: configure.yml
  vars:
    _slurm_hosts: "{{ _rdma_controller_target }}"

- name: Set up the other hosts
  ansible.builtin.import_tasks: configure.yml
  vars:
    _slurm_hosts: "{{ _rdma_targets | reject('eq', _rdma_cluster.controller) | list }}"
