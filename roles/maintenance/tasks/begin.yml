---
- name: Note the batch
  ansible.builtin.set_fact:
    _maintenance_batch: "{{ ansible_play_batch }}"

- name: Drain the node, and wait for its jobs
  rdma_launch.cluster.maintenance:
    state: begun
    node: "{{ _rdma_host.name }}"
    drain: "{{ _maintenance_disruptive }}"
    listed_by_us: "{{ _rdma_host.settings.slurm_enabled }}"
    wait_s: "{{ 0 if ansible_check_mode else [60, rdma_drain_timeout_s | int] | min }}"
  environment: "{{ _rdma_host.settings.health_environment }}"
  register: _maintenance_begun
  until: ansible_check_mode or _maintenance_begun.idle | default(true)
  retries: "{{ [rdma_drain_timeout_s | int // 60, 1] | max }}"
  delay: 1
