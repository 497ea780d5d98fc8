---
- name: Run Slurm
  when: _rdma_host.settings.slurm_enabled
  block:
    - name: Keep a node that comes back from taking jobs at once
      rdma_launch.cluster.component:
        name: slurmd
        services: [{name: slurmd, state: stopped}]
      when: inventory_hostname in _rdma_cluster.slurm.newcomers and _rdma_host.facts.slurm.slurmd

    - name: Give the hosts Slurm's files
      ansible.builtin.import_tasks: members.yml

    - name: Start a new node, drained until it is verified
      when: inventory_hostname in _rdma_cluster.slurm.newcomers
      block:
        - name: Drain the new node
          rdma_launch.cluster.maintenance:
            state: held
            node: "{{ _rdma_host.name }}"
            why: not verified yet
            listed_by_us: true
          when: not ansible_check_mode

        - name: Start slurmd
          rdma_launch.cluster.component:
            name: slurmd
            services: [{name: slurmd}]
