---
- name: Export the folder
  ansible.builtin.import_tasks: members.yml

- name: Mount the folder
  rdma_launch.cluster.component:
    name: nfs-client
    packages: "{{ _rdma_packages.nfs_client }}"
    sources: "{{ _rdma_sources }}"
    files:
      - path: /etc/systemd/system/{{ shared_folder_path | rdma_launch.cluster.mount_unit }}
        content: "{{ lookup('ansible.builtin.template', 'mount.j2') }}"
    services:
      # Jobs have files open there, so new options wait for the next boot, but for nosuid and nodev.
      - {name: "{{ shared_folder_path | rdma_launch.cluster.mount_unit }}", on_change: nothing}
    commands: "{{ _rdma_host.facts.shared_folder | rdma_launch.cluster.remount_commands(shared_folder_path, _shared_folder_options) }}"
  vars:
    _shared_folder_options: "{{ _rdma_host.settings.shared_folder_mount_options | rdma_launch.cluster.mount_options }}"
  when:
    - shared_folder_path is truthy
    - shared_folder_source is truthy or inventory_hostname != _rdma_cluster.controller
