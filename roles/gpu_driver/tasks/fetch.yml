---
- name: Download and verify the GPU driver
  rdma_launch.cluster.gpu_driver: {stage: fetch}
  module_defaults:
    rdma_launch.cluster.gpu_driver: "{{ _gpu_driver_options }}"
