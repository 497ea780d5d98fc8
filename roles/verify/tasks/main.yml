---
- name: Verify every node
  ansible.builtin.import_tasks: checks.yml
  vars:
    _verify_hosts: "{{ ansible_play_hosts_all }}"
    _verify_spare: "{{ _rdma_cluster.members | rdma_launch.cluster.with_part('fabric') | reject('in', ansible_play_hosts_all) | list }}"
    _verify_in_slurm: "{{ _rdma_host.settings.slurm_enabled and 'compute' in _rdma_host.parts }}"
    _verify_lenient: false
    _verify_patience_s: "{{ verify_settle_s if _verify_after_change | default(false) else 0 }}"
    _verify_file: "{{ verify_report_file }}"
