---
- name: Let the members in
  ansible.builtin.import_tasks: members.yml
