---
slurm_enabled: true
slurm_cluster_name: cluster
slurm_uid: 64030
slurm_partitions:
  - name: main
    group: compute
slurm_cgroups: null
slurm_gpu_cores: null
slurm_settings: {}
slurm_node_options: {}
slurm_replace_existing: false
