---
- name: From bare machines to a verified cluster
  ansible.builtin.import_playbook: playbooks/site.yml
