---
- name: State the fabric for the launcher
  rdma_launch.cluster.component:
    name: site-file
    files:
      - path: /etc/rdma-launch/site.yaml
        content: "{{ _runtime_site | rdma_launch.cluster.stated | to_nice_json(indent=2, sort_keys=false) }}\n"
      # For jobs that the launcher does not start.
      - path: /etc/nccl.conf
        block: "{{ 'NCCL_IB_DISABLE=1\nNCCL_NET=Socket' if _rdma_rollback | default(false) else '' }}"
