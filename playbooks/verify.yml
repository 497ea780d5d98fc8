---
- name: Check the inventory and the hosts
  ansible.builtin.import_playbook: survey.yml
  vars:
    _rdma_playbook: verify

- name: Verify the cluster
  hosts: compute:subnet_manager
  gather_facts: false
  become: true
  roles:
    - role: rdma_launch.cluster.verify
