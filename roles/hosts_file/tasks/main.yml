---
- name: Give every host its name
  rdma_launch.cluster.component:
    name: hosts
    files:
      - path: /etc/hosts
        block: "{{ lookup('ansible.builtin.template', 'hosts.j2') }}"
        # Debian puts the host's own name on loopback, and Gloo then tells its peers that address.
        disable_lines: '127\.0\.1\.1\s'
  delegate_to: "{{ item }}"
  loop: "{{ _rdma_targets }}"
  when: _rdma_cluster.members[item].hosts_file
  ignore_unreachable: "{{ _rdma_targets | length > 1 }}"
