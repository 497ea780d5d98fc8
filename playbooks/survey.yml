---
- name: Look at the inventory
  hosts: localhost
  gather_facts: false
  become: false
  tags: [always]
  tasks:
    - name: Stop at an inventory with no nodes
      ansible.builtin.fail:
        msg: >-
          The inventory has no host in the group `compute`. Start from an example:
          `cp inventory/roce/hosts.yml inventory/hosts.yml` (or infiniband, or efa).
          List your hosts in it, and run this again. Or name another inventory with -i.
      when: groups.compute | default([]) | length == 0

- name: Look at the hosts
  hosts: controller:login:compute:subnet_manager
  gather_facts: false
  become: true
  roles:
    - role: rdma_launch.cluster.rdma
      tags: [always]
