---
# AWS instances with EFA, in one subnet and one security group that allows all traffic to and from itself.
# docs/variables.md has every variable.
all:
  vars:
    ansible_user: ubuntu # with sudo
    rdma_fabric: efa

    # For an image that has run AWS's EFA installer, which also brings NCCL's plug-in.
    # `inbox` installs the system's rdma-core and libfabric, and jobs must then bring the plug-in.
    rdma_driver_kind: existing
    # gpu_driver_version: 580.95.05

    # Jobs need a folder that all hosts see. Leave this out if there is one.
    shared_folder_path: /shared

    # Prometheus and Grafana on the controller. Grafana comes from its own repository.
    monitoring_enabled: true
    # grafana_enabled: false
  children:
    # Also the login host, unless there is a group `login`.
    controller:
      hosts:
        head: {ansible_host: 192.0.2.10}
    compute:
      hosts:
        gpu01: {ansible_host: 192.0.2.11}
        gpu02: {ansible_host: 192.0.2.12}
