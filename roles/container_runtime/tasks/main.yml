---
- name: Install the container runtime
  rdma_launch.cluster.component:
    name: containers
    packages: "{{ container_runtime_packages or _container_runtime_packages[container_runtime_kind] }}"
    sources: "{{ _rdma_sources }}"
    files:
      - path: /etc/slurm/plugstack.conf
        block: include /usr/share/pyxis/pyxis.conf
        when: "{{ container_runtime_kind == 'pyxis' }}"
      # enroot's hook passes the HCAs in only when this is set.
      - path: /etc/enroot/environ.d/50-rdma-launch.env
        content: "MELLANOX_VISIBLE_DEVICES=all\n"
        when: "{{ container_runtime_kind == 'pyxis' and rdma_fabric != 'efa' and 'compute' in _rdma_host.parts }}"
    services:
      - {name: slurmd, state: unchanged, when: "{{ container_runtime_kind == 'pyxis' }}"}
  when:
    - container_runtime_kind != 'none'
    - _rdma_collect_into is defined or _rdma_host.parts | intersect(['login', 'compute']) | length > 0
