---
# Also on the hosts that a limited run tells of a change, whose units at boot read what it stores there.
- name: Install the rdma_launch package
  rdma_launch.cluster.kit:
    archive_base64: "{{ lookup('rdma_launch.cluster.kit', 'archive') }}"
    link: /opt/rdma-launch/kit
  delegate_to: "{{ item }}"
  loop: "{{ _rdma_targets if _kit_due else [] }}"
  ignore_unreachable: "{{ _rdma_cluster.left_out | default([]) | length > 0 }}"

- name: Note that the package is there
  ansible.builtin.set_fact:
    _kit_installed: true
  when: _kit_due
