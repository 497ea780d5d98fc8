---
- name: Install the container runtime
  rdma_launch.cluster.component:
    name: containers
    packages: "{{ container_runtime_packages or _container_runtime_packages[container_runtime_kind] }}"
    sources: "{{ _rdma_sources }}"
    files:
      - {path: "{{ container_runtime_folder }}", state: directory, new_mode: "1777", when: "{{ _container_runtime_pyxis }}"}
  when: container_runtime_kind != 'none' and _container_runtime_here

# A mirror that lacks one still gives containers. The last task says what is then missing, and what it is for.
- name: Install the programs that enroot's package only suggests
  rdma_launch.cluster.component:
    name: containers
    packages: "{{ item }}"
    sources: "{{ _rdma_sources }}"
  loop: "{{ _container_runtime_helpers if _container_runtime_pyxis and not container_runtime_packages else [] }}"
  register: _container_runtime_helper
  changed_when: _container_runtime_helper is changed and _container_runtime_helper is not failed
  failed_when: _container_runtime_helper is failed and _rdma_collect_into is defined

- name: Set pyxis and enroot up, or take their settings away
  rdma_launch.cluster.pyxis:
    wanted: "{{ _container_runtime_pyxis }}"
    folder: "{{ container_runtime_folder }}"
    compute: "{{ 'compute' in _rdma_host.parts }}"
    gpus: "{{ _container_runtime_gpus }}"
  when:
    - _rdma_collect_into is not defined
    - _container_runtime_pyxis or _rdma_host.facts.pyxis_in_place | default(false)
  register: _container_runtime_set_up

- name: Say what will not work in containers
  ansible.builtin.debug:
    msg: "{{ _container_runtime_set_up.shortfalls }}"
  when: _container_runtime_set_up.shortfalls | default([]) | length > 0
