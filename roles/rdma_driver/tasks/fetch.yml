---
- name: Copy the tarball
  ansible.builtin.copy:
    src: "{{ rdma_driver_tarball | realpath }}"
    dest: /var/lib/rdma-launch/
    mode: "0600"
  diff: false
  when: _rdma_driver_tarball_is_here

- name: Download and verify the driver
  rdma_launch.cluster.ofed: {stage: fetch}
  module_defaults:
    rdma_launch.cluster.ofed: "{{ _rdma_driver_ofed }}"
  when: _rdma_driver_is_nvidias
