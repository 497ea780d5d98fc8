---
# Every role depends on this one. The survey is made once in a run.
- name: Survey the hosts
  ansible.builtin.include_tasks:
    file: survey.yml
    apply: {tags: [always]}
  when: _rdma_host is not defined
  tags: [always]
