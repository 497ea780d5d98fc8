---
# An InfiniBand cluster. docs/variables.md has every variable.
all:
  vars:
    ansible_user: admin # with sudo
    rdma_fabric: infiniband
    rdma_min_rate_gbps: 400

    # inbox (the default), mlnx_ofed, doca or existing.
    rdma_driver_kind: doca
    rdma_driver_version: 3.2.3
    # gpu_driver_version: 580.95.05

    # Jobs need a folder that all hosts see. Leave this out if there is one.
    shared_folder_path: /shared
    # accounts_users: [{name: research, uid: 2001}]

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
      vars:
        # Leave this out, and the probe tells the compute ports from those for storage.
        rdma_rails: [mlx5_0, mlx5_1]
        # For IPoIB:
        # infiniband_ipoib: true
        # rdma_rails: [{hca: mlx5_0, address: 10.1.0.1/24}, mlx5_1]
    # These run opensm. Leave the group out if a switch or UFM manages the subnet.
    subnet_manager:
      hosts:
        gpu01:
