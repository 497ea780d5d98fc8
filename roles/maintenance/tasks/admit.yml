---
- name: Put the node in service, if it waits for verification
  rdma_launch.cluster.maintenance:
    state: admitted
    node: "{{ _rdma_host.name }}"
  environment: "{{ _rdma_host.settings.health_environment }}"
