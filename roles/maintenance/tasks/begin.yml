---
- name: Note the batch
  ansible.builtin.set_fact:
    _maintenance_batch: "{{ ansible_play_batch }}"

- name: Drain the node, and wait for its jobs
  rdma_launch.cluster.maintenance:
    state: begun
    node: "{{ _rdma_host.name }}"
    drain: "{{ _maintenance_disruptive }}"
    wait_s: "{{ [60, rdma_drain_timeout_s | int] | min }}"
  register: _maintenance_begun
  until: _maintenance_begun.idle | default(true)
  retries: "{{ [rdma_drain_timeout_s | int // 60, 1] | max }}"
  delay: 1
