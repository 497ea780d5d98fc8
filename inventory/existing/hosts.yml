---
# A cluster that is in use. It gains the site file, the launcher and verification, and no node is drained.
# playbooks/discover.yml drafts this file from bare host names, and playbooks/uninstall.yml takes it all away again.
all:
  vars:
    ansible_user: admin # with sudo
    rdma_fabric: roce # or infiniband, or efa

    # What stays the site's. Take a line out, and the kit takes that part over.
    slurm_enabled: false
    rdma_driver_kind: existing
    rdma_keep: [mtu, qos]
    firewall_enabled: false
    health_enabled: false
    verify_drain: false

    # On RoCE, the class that your cards and switches keep lossless. Jobs are told to use it.
    roce_priority: 3
    roce_dscp: 26
  children:
    # Optional. It gets the launcher, unless there is a group `login`.
    controller:
      hosts:
        head: {ansible_host: 192.0.2.10}
    # By their names in Slurm; or give each its `rdma_node_name`.
    compute:
      hosts:
        gpu01: {ansible_host: 192.0.2.11}
        gpu02: {ansible_host: 192.0.2.12}
      # Unset, the probe chooses the rails. They keep their addresses.
      # vars: {rdma_rails: [ens1f0np0, ens2f0np0]}
