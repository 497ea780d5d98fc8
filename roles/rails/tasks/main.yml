---
- name: Set the rails again after each boot and each driver restart
  rdma_launch.cluster.component:
    name: rails
    files:
      - path: /etc/systemd/system/rdma-launch-rails.service
        content: "{{ lookup('ansible.builtin.file', 'rdma-launch-rails.service') }}\n"
      - path: /etc/udev/rules.d/99-rdma-launch.rules
        content: "{{ lookup('ansible.builtin.file', '99-rdma-launch.rules') }}\n"
    services:
      - {name: rdma-launch-rails, state: enabled, on_change: nothing}
  when: "'fabric' in _rdma_host.parts"

- name: Compare the rails with the policy
  ansible.builtin.import_tasks: plan.yml
