---
# For a delegated task, Ansible would work the template out with the name of the host that delegates.
- name: Settle the addresses that the inventory gives as templates # noqa: run-once[task]
  ansible.builtin.set_fact:
    ansible_host: "{{ hostvars[item].ansible_host }}"
  delegate_to: "{{ item }}"
  delegate_facts: true
  loop: "{{ _rdma_all_hosts | rdma_launch.cluster.with_templated_address(hostvars) }}"
  run_once: true

- name: Check the variables, and read the host
  rdma_launch.cluster.survey:
    playbook: "{{ _rdma_purpose }}"
  register: _rdma_host

- name: Read the list of members from hosts that this run leaves out # noqa: run-once[task]
  rdma_launch.cluster.host_survey:
  delegate_to: "{{ item }}"
  loop: "{{ (_rdma_all_hosts | reject('in', ansible_play_hosts_all) | list)[:2] }}"
  when: _rdma_purpose != 'bundle' and _rdma_host.facts is defined
  run_once: true
  ignore_unreachable: true
  register: _rdma_left_out

- name: Check the hosts against each other # noqa: run-once[task]
  rdma_launch.cluster.roster:
    left_out: "{{ _rdma_left_out.results | default([]) | reject('skipped') | list }}"
    playbook: "{{ _rdma_purpose }}"
  run_once: true
  any_errors_fatal: true
  register: _rdma_cluster

- name: Check our files on the other hosts, which are to learn of the change # noqa: run-once[task]
  rdma_launch.cluster.check_files:
    claims: "{{ _rdma_host.claims }}"
  delegate_to: "{{ item }}"
  loop: "{{ _rdma_cluster.left_out | default([]) }}"
  run_once: true
  ignore_unreachable: true
  any_errors_fatal: true

- name: Check that no job would be lost
  ansible.builtin.import_tasks: guard.yml
  vars:
    _rdma_closing: false
