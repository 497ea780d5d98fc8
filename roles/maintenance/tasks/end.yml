---
- name: Resume the node, if these roles drained it
  rdma_launch.cluster.maintenance:
    state: ended
    node: "{{ _rdma_host.name }}"
    why: "{{ 'no traffic test yet' if _verify_held_after_batch | default(false) else none }}"
  environment: "{{ _rdma_host.settings.health_environment }}"

- name: Note that the node has had its turn
  ansible.builtin.set_fact:
    _maintenance_done: true

# Only now, so that the healthy nodes of the batch are back in service.
- name: Stop after a batch that failed
  ansible.builtin.fail:
    msg: >-
      Stopped, because {{ _maintenance_batch | difference(ansible_play_batch) | join(', ') }} failed. What was drained stays so.
      Later batches were not touched. Mend the fault and run again, or leave the node out with --limit.
  when: _maintenance_batch | difference(ansible_play_batch) | length > 0
  any_errors_fatal: true
