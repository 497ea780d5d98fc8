---
argument_specs:
  main:
    short_description: The rdma_launch package, in /opt/rdma-launch
    options: {}
