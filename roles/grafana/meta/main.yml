---
dependencies:
  - role: rdma_launch.cluster.kit
