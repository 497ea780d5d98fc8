---
- name: Download and verify the GPU driver
  rdma_launch.cluster.gpu_driver: "{{ _gpu_driver_options | combine({'stage': 'fetch'}) }}" # noqa: args[module]
