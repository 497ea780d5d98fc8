---
- name: Set the rails again after each boot and each driver restart
  rdma_launch.cluster.component:
    name: rails
    files:
      - path: /etc/systemd/system/rdma-launch-rails.service
        content: "{{ lookup('ansible.builtin.file', 'rdma-launch-rails.service') }}\n"
      - path: /etc/udev/rules.d/99-rdma-launch.rules
        content: "{{ lookup('ansible.builtin.file', '99-rdma-launch.rules') }}\n"
      # It would try DHCP on a rail, and flush the address when that fails.
      - path: /etc/NetworkManager/conf.d/90-rdma-launch.conf
        state: "{{ 'file' if _rails_addressed else 'absent' }}"
        content: "[device-rdma-launch]\nmatch-device={{ _rails_addressed | map('regex_replace', '^', 'interface-name:') | join(',') }}\nmanaged=0\n"
        when: "{{ _rdma_host.facts.network_manager }}"
    services:
      - {name: rdma-launch-rails, state: enabled, on_change: nothing}
      - {name: NetworkManager, state: unchanged, on_change: reload}
  when: "'fabric' in _rdma_host.parts"

- name: Compare the rails with the policy
  ansible.builtin.import_tasks: plan.yml
