---
# It needs only the hosts' names, and changes nothing on them.
- name: Report what is there, and draft an inventory
  hosts: all
  gather_facts: false
  become: true
  tasks:
    - name: Read the host
      rdma_launch.cluster.discover:
      register: _rdma_discovered

    - name: Draft the inventory # noqa: run-once[task]
      rdma_launch.cluster.draft:
        file: "{{ rdma_draft_file | default(none) }}"
      run_once: true
