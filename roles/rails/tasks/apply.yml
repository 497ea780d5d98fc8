---
- name: Change what differs on the rails
  rdma_launch.cluster.rails:
    stage: apply
    policy: "{{ _rdma_host.policy }}"
    management: "{{ _rdma_host.management }}"
    rollback: "{{ _rdma_rollback | default(false) }}"
    patience_s: "{{ _rdma_host.settings.verify_settle_s if _rdma_driver_applied is defined and _rdma_driver_applied is changed else 0 }}"
  register: _rails_state

- name: Say what is left to the operator
  ansible.builtin.debug:
    msg: "{{ _rails_state.notes }}"
  when: _rails_state.notes | default([]) | length > 0
