---
- name: Install and load NVIDIA's driver
  rdma_launch.cluster.ofed: "{{ _rdma_driver_ofed | combine({'stage': 'apply'}) }}" # noqa: args[module]
  when: _rdma_driver_plan.pending | default([]) | length > 0
  register: _rdma_driver_applied
