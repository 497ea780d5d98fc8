---
- name: Store the list of members on each host
  rdma_launch.cluster.component:
    name: roster
    stored: {roster: "{{ _rdma_cluster.roster }}"}
  delegate_to: "{{ item }}"
  loop: "{{ _rdma_targets }}"
  ignore_unreachable: "{{ _rdma_targets | length > 1 }}"
  diff: false
