---
- name: List the nodes that need a turn in a batch
  ansible.builtin.group_by:
    key: rdma_maintenance
  changed_when: false
  when:
    - _maintenance_plans | map(attribute='pending', default=[]) | flatten | length > 0 or _rdma_host.facts.in_maintenance
    - not ansible_check_mode
