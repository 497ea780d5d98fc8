---
dependencies:
  - role: rdma_launch.cluster.rdma
