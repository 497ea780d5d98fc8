---
- name: List the nodes that need a turn in a batch
  ansible.builtin.group_by:
    key: rdma_maintenance
  changed_when: false
  when:
    - _maintenance_plans | map(attribute='pending', default=[]) | flatten | length > 0 or _rdma_host.facts.in_maintenance
    - not ansible_check_mode

- name: Say which nodes a real run would drain
  ansible.builtin.debug:
    msg: A real run drains this node, if it is in Slurm, and waits for its jobs.
  when: ansible_check_mode and _maintenance_disruptive
