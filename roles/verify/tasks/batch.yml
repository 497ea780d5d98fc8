---
- name: Verify the nodes of this batch
  ansible.builtin.import_tasks: checks.yml
  vars:
    _verify_hosts: "{{ ansible_play_batch }}"
    # A node that has not had its turn may be on other addresses or another VLAN.
    _verify_waiting: >-
      {{ groups.rdma_maintenance | map('extract', hostvars) | rejectattr('_maintenance_done', 'defined')
         | map(attribute='inventory_hostname') | list }}
    _verify_spare: >-
      {{ _rdma_cluster.members | rdma_launch.cluster.with_part('fabric') | reject('in', _verify_waiting)
         | select('in', _rdma_cluster.surveyed) | list }}
    _verify_in_slurm: false
    _verify_lenient: "{{ not _maintenance_begun.in_slurm }}"
    _verify_patience_s: "{{ 0 if _verify_lenient else verify_settle_s }}"
    _verify_file: ""
