---
- name: Export the folder from the controller to the members
  rdma_launch.cluster.component:
    name: nfs-server
    packages: "{{ _rdma_packages_by_family[_rdma_cluster.members[item].family].nfs_server }}"
    sources: "{{ _rdma_sources }}"
    files:
      - {path: "{{ shared_folder_path }}", state: directory, new_mode: "1777"}
      - path: /etc/exports.d/rdma-launch.exports
        content: "{{ lookup('ansible.builtin.template', 'exports.j2') }}"
    services:
      - {name: nfs-server, on_change: nothing}
    commands:
      - [exportfs, -ra]
  delegate_to: "{{ item }}"
  loop: "{{ _rdma_controller_target if shared_folder_path is truthy and shared_folder_source is falsy else [] }}"
