---
- name: Keep accounts on the controller
  when: slurm_accounting_enabled | bool and inventory_hostname == _rdma_cluster.controller
  block:
    - name: Run the database
      rdma_launch.cluster.component:
        name: accounting-database
        packages: "{{ _rdma_packages.slurm_accounting }}"
        sources: "{{ _rdma_sources }}"
        files:
          - path: "{{ _slurm_accounting_database_settings[_rdma_host.family] }}/90-rdma-launch.cnf"
            content: "[mysqld]\nbind-address=127.0.0.1\ninnodb_buffer_pool_size=1G\ninnodb_lock_wait_timeout=900\n"
        services: [{name: mariadb}]
        commands:
          # The socket tells MariaDB who slurmdbd is, so there is no password to keep.
          - - mysql
            - >-
              --execute=CREATE USER IF NOT EXISTS slurm@localhost IDENTIFIED VIA unix_socket;
              GRANT ALL ON slurm_acct_db.* TO slurm@localhost

    - name: Run slurmdbd
      rdma_launch.cluster.component:
        name: slurmdbd
        files:
          - path: /etc/slurm/slurmdbd.conf
            content: "{{ lookup('ansible.builtin.template', 'slurmdbd.conf.j2') }}"
            owner: slurm
            mode: "0600"
          # As root it would be refused by the socket. slurmctld cannot start for the first time until it listens.
          - path: /etc/systemd/system/slurmdbd.service.d/rdma-launch.conf
            content: "{{ lookup('ansible.builtin.file', 'slurmdbd.conf') }}\n"
        services: [{name: slurmdbd}]
