---
- name: Check the inventory and the hosts
  ansible.builtin.import_playbook: survey.yml
  vars:
    _rdma_playbook: rollback

# First, so that no new job starts on a fabric that has lost its QoS.
- name: Move the site's jobs to TCP
  hosts: controller:login:compute:subnet_manager
  gather_facts: false
  become: true
  vars:
    _rdma_rollback: true
  tasks:
    - name: Find what differs from the QoS that was found
      ansible.builtin.import_role: {name: rdma_launch.cluster.rails, tasks_from: plan}
    - name: Turn RDMA off in the site file
      ansible.builtin.import_role: {name: rdma_launch.cluster.runtime, tasks_from: site_file}
    - name: List the nodes to change
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance}

- name: Restore the QoS that was found, a batch at a time
  hosts: controller:login:compute:subnet_manager:&rdma_maintenance
  serial: "{{ hostvars[groups.rdma_maintenance[0]]._rdma_host.settings.rdma_batches if 'rdma_maintenance' in groups else 1 }}"
  gather_facts: false
  become: true
  vars:
    _rdma_rollback: true
  tasks:
    - name: Take the node out of service
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: begin}
    - name: Restore the rails
      ansible.builtin.import_role: {name: rdma_launch.cluster.rails, tasks_from: apply}
    - name: Put the node back in service
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: end}

- name: Sum up a dry run
  ansible.builtin.import_playbook: summary.yml
