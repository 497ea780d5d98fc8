---
- name: Install what the launcher needs
  rdma_launch.cluster.python_environment:
    path: /opt/rdma-launch/launcher
    python: "{{ _runtime_python }}"
    requirements: "{{ lookup('rdma_launch.cluster.kit', 'dependencies') }}"
    pip_options: "{{ rdma_pip_options }}"
    sources: "{{ _rdma_sources }}"
  when: _runtime_has_launcher

- name: Install VERL
  rdma_launch.cluster.python_environment:
    path: "{{ _runtime_verl_path }}"
    python: "{{ runtime_verl_python or _runtime_python }}"
    requirements: "{{ _runtime_verl_requirements }}"
    pip_options: "{{ rdma_pip_options }}"
    sources: "{{ _rdma_sources }}"
  when: _runtime_has_verl
