---
- name: Install the rdma_launch package
  rdma_launch.cluster.kit:
    archive_base64: "{{ lookup('rdma_launch.cluster.kit', 'archive') }}"
    link: /opt/rdma-launch/kit
  when: not _kit_installed | default(false) and _rdma_collect_into is not defined

- name: Note that the package is there
  ansible.builtin.set_fact:
    _kit_installed: true
  when: not _kit_installed | default(false)
