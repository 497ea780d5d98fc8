---
- name: Check the inventory and the hosts
  ansible.builtin.import_playbook: survey.yml

- name: Make the changes that disturb no job
  hosts: controller:login:compute:subnet_manager
  gather_facts: false
  become: true
  roles:
    - role: rdma_launch.cluster.bundle
      tags: [always]
    - role: rdma_launch.cluster.hosts_file
      tags: [slurm]
    - role: rdma_launch.cluster.accounts
      tags: [slurm]
    - role: rdma_launch.cluster.time_sync
      tags: [slurm]
    - role: rdma_launch.cluster.firewall
      tags: [firewall, fabric, slurm, monitoring]
    - role: rdma_launch.cluster.rdma_driver
      tags: [fabric]
    - role: rdma_launch.cluster.gpu_driver
      tags: [fabric]
    - role: rdma_launch.cluster.roce
      tags: [fabric]
    - role: rdma_launch.cluster.infiniband
      tags: [fabric]
    - role: rdma_launch.cluster.rails
      tags: [fabric, runtime]
    - role: rdma_launch.cluster.maintenance
      tags: [fabric]

- name: Make the disruptive changes, a batch at a time
  # That group lists its hosts as their answers came in. Batches follow the inventory.
  hosts: controller:login:compute:subnet_manager:&rdma_maintenance
  serial: "{{ hostvars[groups.rdma_maintenance[0]]._rdma_host.settings.rdma_batches if 'rdma_maintenance' in groups else 1 }}"
  gather_facts: false
  become: true
  tags: [fabric]
  tasks:
    - name: Take the node out of service
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: begin}
    - name: Install the RDMA driver
      ansible.builtin.import_role: {name: rdma_launch.cluster.rdma_driver, tasks_from: apply}
    - name: Install the GPU driver
      ansible.builtin.import_role: {name: rdma_launch.cluster.gpu_driver, tasks_from: apply}
    - name: Reboot where a driver needs it
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: reboot}
    - name: Run the subnet manager
      ansible.builtin.import_role: {name: rdma_launch.cluster.infiniband, tasks_from: subnet_manager}
    - name: Set the rails
      ansible.builtin.import_role: {name: rdma_launch.cluster.rails, tasks_from: apply}
    - name: Have its site file follow its rails
      ansible.builtin.import_role: {name: rdma_launch.cluster.runtime, tasks_from: follow_rails}
    - name: Verify the batch
      ansible.builtin.import_role: {name: rdma_launch.cluster.verify, tasks_from: batch}
    - name: Put the node back in service
      ansible.builtin.import_role: {name: rdma_launch.cluster.maintenance, tasks_from: end}

- name: Set up Slurm and the launcher
  hosts: controller:login:compute:subnet_manager
  gather_facts: false
  become: true
  roles:
    - role: rdma_launch.cluster.shared_folder
      tags: [slurm]
    - role: rdma_launch.cluster.munge
      tags: [slurm]
    - role: rdma_launch.cluster.slurm_accounting
      tags: [slurm]
    - role: rdma_launch.cluster.slurm
      tags: [slurm]
    - role: rdma_launch.cluster.container_runtime
      tags: [slurm]
    - role: rdma_launch.cluster.runtime
      tags: [runtime]
    # After the site file, which holds the policy that it checks.
    - role: rdma_launch.cluster.health
      tags: [slurm, health]
  tasks:
    # It says what Slurm has been told. To a limited run it also says that the other hosts know everything.
    - name: Store the list of members
      ansible.builtin.import_role: {name: rdma_launch.cluster.rdma, tasks_from: store}
      tags: [always]
      when: ansible_run_tags | intersect(['all', 'untagged'] + ([] if _rdma_cluster.left_out else ['slurm'])) | length > 0

# Before verification, which drops the very hosts that most need watching.
- name: Set up monitoring
  hosts: controller:login:compute:subnet_manager
  gather_facts: false
  become: true
  tags: [monitoring]
  roles:
    - role: rdma_launch.cluster.monitoring
    - role: rdma_launch.cluster.node_exporter
    - role: rdma_launch.cluster.prometheus
    - role: rdma_launch.cluster.grafana

- name: Verify the cluster
  hosts: compute:subnet_manager
  gather_facts: false
  become: true
  tags: [verify]
  tasks:
    # A dry run has shown its drift, and a bare host would fail every check.
    - name: Verify, with time for what was restarted
      ansible.builtin.import_role: {name: rdma_launch.cluster.verify}
      vars:
        _verify_after_change: true
      when: not ansible_check_mode

- name: Sum up a dry run
  ansible.builtin.import_playbook: summary.yml
