---
- name: Store the list of members on each host
  rdma_launch.cluster.component:
    name: roster
    files:
      - path: /var/lib/rdma-launch/roster.json
        content: "{{ _rdma_cluster.roster | to_nice_json }}\n"
  delegate_to: "{{ item }}"
  loop: "{{ _rdma_targets }}"
  ignore_unreachable: "{{ _rdma_targets | length > 1 }}"
  diff: false
