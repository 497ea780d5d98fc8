---
_rdma_purpose: "{{ 'bundle' if _rdma_collect_into is defined else _rdma_playbook | default('site') }}"
_rdma_all_hosts: >-
  {{ ['controller', 'login', 'compute', 'subnet_manager'] | select('in', groups) | map('extract', groups) | flatten | unique }}

# This host, unless it is leaving. When a run with --limit changes the members, its first host also tells those that it leaves out.
_rdma_targets: >-
  {{ ([] if _rdma_purpose == 'decommission' else [inventory_hostname])
     + (_rdma_cluster.left_out if inventory_hostname == ansible_play_hosts[0] else []) }}
_rdma_controller_target: "{{ _rdma_targets | select('eq', _rdma_cluster.controller) | list }}"

_rdma_sources:
  proxy: "{{ rdma_proxy }}"
  mirrors: "{{ _rdma_host.settings.rdma_mirrors }}"
  only_mirrors: "{{ _rdma_host.settings.rdma_only_mirrors }}"
  bundle: "{{ _rdma_host.settings.bundle_file is truthy }}"
  collect_into: "{{ _rdma_collect_into | default(none) }}"

_rdma_monitoring: "{{ _rdma_cluster.monitoring[inventory_hostname] }}"

_rdma_packages: "{{ _rdma_packages_by_family[_rdma_host.family] }}"
_rdma_packages_by_family:
  debian:
    extra_repository: []
    tools: [iproute2, iputils-ping, pciutils]
    inbox: [rdma-core, ibverbs-providers, ibverbs-utils, rdmacm-utils, infiniband-diags, perftest]
    efa: [libfabric-bin]
    opensm: [opensm]
    time: [chrony]
    munge: [munge]
    slurm_login: [slurm-client]
    slurm_controller: [slurmctld]
    slurm_compute: [slurmd, dbus]
    slurm_accounting: [slurmdbd, mariadb-server]
    nfs_server: [nfs-kernel-server]
    nfs_client: [nfs-common]
    python: [python3-venv]
    node_exporter: [prometheus-node-exporter]
    prometheus: [prometheus]
  redhat:
    extra_repository: [epel-release]
    tools: [iproute, iputils, pciutils, tar]
    inbox: [rdma-core, libibverbs-utils, librdmacm-utils, infiniband-diags, perftest]
    efa: [libfabric]
    opensm: [opensm]
    time: [chrony]
    munge: [munge]
    slurm_login: [slurm]
    slurm_controller: [slurm-slurmctld]
    slurm_compute: [slurm-slurmd]
    slurm_accounting: [slurm-slurmdbd, mariadb-server]
    nfs_server: [nfs-utils]
    nfs_client: [nfs-utils]
    python: [python3.11, python3.11-pip]
    node_exporter: [node-exporter]
    prometheus: [prometheus]
