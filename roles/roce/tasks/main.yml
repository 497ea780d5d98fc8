---
- name: Load Soft-RoCE
  rdma_launch.cluster.component:
    name: soft-roce
    files:
      - {path: /etc/modules-load.d/rdma-launch-rxe.conf, content: "rdma_rxe\n"}
    kernel_modules: [rdma_rxe]
  when: _rdma_host.policy.soft | default(false)

- name: Write the matching switch settings
  when: inventory_hostname == _roce_hosts | select('in', ansible_play_hosts) | first | default('')
  delegate_to: localhost
  become: false
  vars:
    ansible_become: false
    ansible_python_interpreter: "{{ ansible_playbook_python }}"
  block:
    - name: Make the folder for the switch settings
      ansible.builtin.file: {path: "{{ _roce_folder }}", state: directory, mode: "0755"}

    - name: Write the settings for each kind of switch
      ansible.builtin.template:
        src: "{{ item }}.j2"
        dest: "{{ _roce_folder }}/{{ item }}.cfg"
        mode: "0644"
      loop: "{{ roce_switch_ports | list }}"
