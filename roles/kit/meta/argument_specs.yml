---
argument_specs:
  inventory:
    short_description: The rdma_launch package, in /opt/rdma-launch
    options: {}
