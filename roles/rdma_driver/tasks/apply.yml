---
- name: Install and load NVIDIA's driver
  rdma_launch.cluster.ofed: {stage: apply}
  module_defaults:
    rdma_launch.cluster.ofed: "{{ _rdma_driver_ofed }}"
  when: _rdma_driver_plan.pending | default([]) | length > 0
  register: _rdma_driver_applied
