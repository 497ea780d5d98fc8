---
- name: Install and configure Slurm
  rdma_launch.cluster.component:
    name: slurm
    packages: >-
      {{ _slurm_packages.slurm_login + (_slurm_packages.slurm_controller if 'controller' in _slurm_parts else [])
         + (_slurm_packages.slurm_compute if 'compute' in _slurm_parts else []) }}
    sources: "{{ _rdma_sources }}"
    # The scripts go wherever slurm.conf goes, and before it: a node that lacks its prolog is drained.
    files: "{{ _rdma_cluster.slurm.scripts + _slurm_folders + _slurm_files }}"
    # Running jobs outlive both restarts.
    services:
      - name: slurmd
        state: "{{ 'started' if 'compute' in _slurm_parts else 'stopped' }}"
        when: "{{ item not in _rdma_cluster.slurm.newcomers }}"
      - {name: slurmctld, when: "{{ 'controller' in _slurm_parts }}"}
  vars:
    _slurm_folders:
      - {path: /var/log/slurm, state: directory, owner: slurm}
      - {path: /var/spool/slurmctld, state: directory, owner: slurm, mode: "0700", when: "{{ 'controller' in _slurm_parts }}"}
      - {path: /var/spool/slurmd, state: directory, when: "{{ 'compute' in _slurm_parts }}"}
    _slurm_files: "{{ _rdma_cluster.slurm.files | dict2items(key_name='path', value_name='content') }}"
    _slurm_parts: "{{ _rdma_cluster.members[item].parts }}"
    _slurm_packages: "{{ _rdma_packages_by_family[_rdma_cluster.members[item].family] }}"
  delegate_to: "{{ item }}"
  loop: "{{ _slurm_hosts }}"
  ignore_unreachable: "{{ item not in [inventory_hostname, _rdma_cluster.controller] }}"
