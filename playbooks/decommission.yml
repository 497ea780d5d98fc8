---
# For the hosts in --limit. The others are told through them.
- name: Check the inventory, the hosts and the jobs
  ansible.builtin.import_playbook: survey.yml
  vars:
    _rdma_playbook: decommission

- name: Take the hosts out of the cluster
  hosts: controller:login:compute:subnet_manager
  gather_facts: false
  become: true
  any_errors_fatal: true
  vars:
    _rdma_playbook: decommission
  tasks:
    - name: Drain the node, and wait for its jobs
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: begin}
    - name: Stop the health check
      ansible.builtin.import_role: {name: rdma_launch.cluster.uninstall, tasks_from: health}
    - name: Restore the rails
      ansible.builtin.import_role: {name: rdma_launch.cluster.rails, tasks_from: remove}
    # While the shared folder is still exported to it, or it could not unmount that.
    - name: Take away its daemons, its key and the kit
      ansible.builtin.import_role: {name: rdma_launch.cluster.uninstall}
    - name: Take it out of Slurm
      ansible.builtin.import_role: {name: rdma_launch.cluster.slurm, tasks_from: members}
      when: _rdma_host.settings.slurm_enabled
    - name: Take it out of the export
      ansible.builtin.import_role: {name: rdma_launch.cluster.shared_folder, tasks_from: members}
    - name: Take it out of the firewalls
      ansible.builtin.import_role: {name: rdma_launch.cluster.firewall, tasks_from: members}
    - name: Take it out of the clock's clients
      ansible.builtin.import_role: {name: rdma_launch.cluster.time_sync, tasks_from: members}
    - name: Take it out of the hosts files
      ansible.builtin.import_role: {name: rdma_launch.cluster.hosts_file}
    - name: Take it out of Prometheus
      ansible.builtin.import_role: {name: rdma_launch.cluster.prometheus, tasks_from: members}
    - name: Store the list of members
      ansible.builtin.import_role: {name: rdma_launch.cluster.rdma, tasks_from: store}
    - name: Say what is left to do
      ansible.builtin.debug:
        msg: >-
          {{ inventory_hostname }} has left. Take it out of the inventory, or the next site.yml adds it again.
          {{ '' if _rdma_host.settings.slurm_enabled else "It stays drained in the site's own Slurm, with slurmd and the key." }}
      when: not ansible_check_mode

- name: Sum up a dry run
  ansible.builtin.import_playbook: summary.yml
