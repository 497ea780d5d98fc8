---
- name: Remove the health check, with its drain and its note
  rdma_launch.cluster.health:
    enabled: false
  when: "'compute' in _rdma_host.parts"
