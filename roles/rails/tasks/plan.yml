---
- name: Find what differs on the rails
  rdma_launch.cluster.rails:
    stage: plan
    policy: "{{ _rdma_host.policy }}"
    management: "{{ _rdma_host.management }}"
    rollback: "{{ _rdma_rollback | default(false) }}"
    driver_pending: "{{ _rdma_driver_plan.pending | default([]) | length > 0 }}"
  when: "'fabric' in _rdma_host.parts"
  register: _rails_state
