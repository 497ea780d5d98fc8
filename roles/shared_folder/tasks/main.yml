---
- name: Share the folder
  when: shared_folder_path is truthy
  block:
    - name: Export the folder from the controller
      rdma_launch.cluster.component:
        name: nfs-server
        packages: "{{ _rdma_packages_by_family[_rdma_cluster.members[item].family].nfs_server }}"
        sources: "{{ _rdma_sources }}"
        files:
          - {path: "{{ shared_folder_path }}", state: directory, new_mode: "1777"}
          - path: /etc/exports.d/rdma-launch.exports
            content: "{{ shared_folder_path }} {{ _rdma_cluster.networks | product(['(rw,sync,no_subtree_check)']) | map('join') | join(' ') }}\n"
        services:
          - {name: nfs-server, on_change: nothing}
        commands:
          - [exportfs, -ra]
      delegate_to: "{{ item }}"
      loop: "{{ _rdma_controller_target if shared_folder_source is falsy else [] }}"

    - name: Mount the folder
      rdma_launch.cluster.component:
        name: nfs-client
        packages: "{{ _rdma_packages.nfs_client }}"
        sources: "{{ _rdma_sources }}"
        files:
          - path: /etc/systemd/system/{{ shared_folder_path | rdma_launch.cluster.mount_unit }}
            content: "{{ lookup('ansible.builtin.template', 'mount.j2') }}"
        services:
          # Jobs have files open there, so new options wait for the next boot.
          - {name: "{{ shared_folder_path | rdma_launch.cluster.mount_unit }}", on_change: nothing}
      when: shared_folder_source is truthy or inventory_hostname != _rdma_cluster.controller
