---
- name: Check the inventory, the hosts and the jobs
  ansible.builtin.import_playbook: survey.yml
  vars:
    _rdma_playbook: uninstall

- name: Find what must wait for jobs
  hosts: controller:login:compute:subnet_manager
  gather_facts: false
  become: true
  vars: &uninstalling
    _rdma_playbook: uninstall
  tasks:
    - name: Close the kit's own Slurm to new jobs
      ansible.builtin.import_role: {name: rdma_launch.cluster.rdma, tasks_from: guard}
      vars:
        _rdma_closing: true
    - name: Stop the health check, which would take the rails' return for a fault
      ansible.builtin.import_role: {name: rdma_launch.cluster.uninstall, tasks_from: health}
    - name: Find what differs from the rails that were found
      ansible.builtin.import_role: {name: rdma_launch.cluster.rails, tasks_from: plan_removal}
    - name: List the nodes to change
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance}

- name: Restore the rails, a batch at a time
  hosts: controller:login:compute:subnet_manager:&rdma_maintenance
  serial: "{{ hostvars[groups.rdma_maintenance[0]]._rdma_host.settings.rdma_batches if 'rdma_maintenance' in groups else 1 }}"
  gather_facts: false
  become: true
  vars: *uninstalling
  tasks:
    - name: Take the node out of service
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: begin}
    - name: Restore the rails
      ansible.builtin.import_role: {name: rdma_launch.cluster.rails, tasks_from: remove}
    - name: Put the node back in service
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: end}

- name: Lift the kit's own drains
  hosts: compute
  gather_facts: false
  become: true
  vars: *uninstalling
  tasks:
    - name: Resume a node that waits for verification
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: admit}
      when: _rdma_host.facts.unverified and not _rdma_host.settings.slurm_enabled

# A client would hang on the shared folder once its server has gone.
- name: Remove the kit from all hosts but the controller
  hosts: login:compute:subnet_manager:!controller
  gather_facts: false
  become: true
  any_errors_fatal: true
  vars: *uninstalling
  roles:
    - role: rdma_launch.cluster.uninstall

- name: Remove the kit from the controller
  hosts: controller
  gather_facts: false
  become: true
  vars: *uninstalling
  roles:
    - role: rdma_launch.cluster.uninstall

- name: Sum up a dry run
  ansible.builtin.import_playbook: summary.yml
