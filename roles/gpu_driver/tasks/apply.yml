---
# Also after a new RDMA driver, which nvidia-peermem is built against.
- name: Install, hold and load the GPU driver
  rdma_launch.cluster.gpu_driver: {stage: apply}
  module_defaults:
    rdma_launch.cluster.gpu_driver: "{{ _gpu_driver_options }}"
  when: _rdma_host.gpu_driver
  register: _gpu_driver_applied
