---
# A RoCE cluster. docs/variables.md has every variable.
all:
  vars:
    ansible_user: admin # with sudo
    rdma_fabric: roce
    rdma_min_rate_gbps: 400

    # inbox (the default), mlnx_ofed, doca or existing.
    rdma_driver_kind: mlnx_ofed
    rdma_driver_version: 24.10-3.2.5.0
    # gpu_driver_version: 580.95.05

    # These must match the switches. site.yml writes their settings to switches.d, beside this file.
    roce_priority: 3
    roce_dscp: 26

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
        gpu01: {ansible_host: 192.0.2.11, number: 1}
        gpu02: {ansible_host: 192.0.2.12, number: 2}
      vars:
        # Names alone will do where the rails have addresses already: [ens1f0np0, ens2f0np0]
        rdma_rails:
          - {interface: ens1f0np0, address: "10.1.0.{{ number }}/24"}
          - {interface: ens2f0np0, address: "10.2.0.{{ number }}/24"}
          # - {interface: ens3f0np0, address: "10.3.0.{{ number }}/24", vlan: 103, gateway: 10.3.0.254}
