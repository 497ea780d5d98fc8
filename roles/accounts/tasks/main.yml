---
- name: Create the accounts
  rdma_launch.cluster.accounts:
    users: "{{ accounts_users }}"
    # Before its package, which would pick any free id.
    services: "{{ [{'name': 'slurm', 'uid': _rdma_host.settings.slurm_uid, 'home': '/nonexistent'}] if _rdma_host.settings.slurm_enabled else [] }}"
  when: _rdma_host.settings.slurm_enabled or accounts_users | length > 0
