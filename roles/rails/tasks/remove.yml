---
- name: Put the rails back as they were found
  rdma_launch.cluster.rails:
    stage: apply
    remove: true
    management: "{{ _rdma_host.management | default([]) }}"
  register: _rails_state

- name: Say what is left to the operator
  ansible.builtin.debug:
    msg: "{{ _rails_state.notes }}"
  when: _rails_state.notes | default([]) | length > 0
