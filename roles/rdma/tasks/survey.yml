---
- name: Check the variables, and read the host
  rdma_launch.cluster.survey:
    for_bundle: "{{ _rdma_collect_into is defined }}"
    installing: "{{ _rdma_installing | default(true) }}"
  register: _rdma_host

- name: Read the list of members from hosts that this run leaves out # noqa: run-once[task]
  rdma_launch.cluster.host_survey:
  delegate_to: "{{ item }}"
  loop: "{{ (_rdma_all_hosts | reject('in', ansible_play_hosts_all) | list)[:2] }}"
  when: _rdma_collect_into is not defined and not _rdma_host.problems
  run_once: true
  ignore_unreachable: true
  register: _rdma_left_out

- name: Check the hosts against each other # noqa: run-once[task]
  rdma_launch.cluster.roster:
    left_out: "{{ _rdma_left_out.results | default([]) | reject('skipped') | list }}"
    for_bundle: "{{ _rdma_collect_into is defined }}"
  run_once: true
  any_errors_fatal: true
  register: _rdma_cluster
