---
_slurm_others: "{{ _rdma_targets | reject('eq', _rdma_cluster.controller) | list }}"
