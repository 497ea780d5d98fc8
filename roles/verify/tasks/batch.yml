---
- name: Verify the nodes of this batch
  ansible.builtin.import_tasks: checks.yml
  vars:
    _verify_hosts: "{{ ansible_play_batch }}"
    # A node that has not had its turn can be the far end only if it works, and keeps its addresses, VLANs and MTU.
    _verify_waiting: "{{ groups.rdma_maintenance | map('extract', hostvars) | rejectattr('_maintenance_done', 'defined') | list }}"
    _verify_unfit: >-
      {{ (_verify_waiting | selectattr('_rails_state.links_pending', 'defined') | selectattr('_rails_state.links_pending') | list
          + _verify_waiting | rejectattr('_rdma_host.facts.slurm.slurmd') | list) | map(attribute='inventory_hostname') | list }}
    _verify_spare: >-
      {{ _rdma_cluster.members | rdma_launch.cluster.with_part('fabric') | reject('in', _verify_unfit)
         | select('in', _rdma_cluster.surveyed) | list }}
    _verify_in_slurm: false
    _verify_admitting: false
    _verify_lenient: "{{ not _maintenance_begun.in_slurm }}"
    _verify_patience_s: "{{ 0 if _verify_lenient else verify_settle_s }}"
    _verify_file: ""

- name: Keep a node that had no partner drained, for the last verification
  ansible.builtin.set_fact:
    _verify_held_after_batch: true
  when:
    - _maintenance_begun.in_slurm and verify_traffic | bool and _verify_traffic.links is not defined
    - _rdma_cluster.members | rdma_launch.cluster.with_part('fabric') | length > 1
    - ansible_run_tags | intersect(['all', 'verify']) | length > 0 and 'verify' not in ansible_skip_tags
