---
- name: Close what is to go, and check the jobs once more
  ansible.builtin.import_role: {name: rdma_launch.cluster.rdma, tasks_from: guard}
  vars:
    _rdma_closing: true

# The controller as a rule, so that settings which it refuses reach no node.
- name: Set up the hosts that come first
  ansible.builtin.import_tasks: configure.yml
  vars:
    _slurm_hosts: "{{ _slurm_others if _rdma_cluster.slurm.nodes_first else _rdma_controller_target }}"
  any_errors_fatal: true

- name: Set up the rest
  ansible.builtin.import_tasks: configure.yml
  vars:
    _slurm_hosts: "{{ _rdma_controller_target if _rdma_cluster.slurm.nodes_first else _slurm_others }}"
