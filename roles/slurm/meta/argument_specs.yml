---
argument_specs:
  inventory:
    short_description: Slurm's controller, nodes and partitions
    options:
      slurm_enabled:
        type: bool
        default: true
        description: False is for a site that has Slurm already. Its nodes are still drained for disruptive changes,
          and by the health check.
      slurm_cluster_name:
        type: str
        default: cluster
        description: Slurm's `ClusterName`. It cannot be changed later.
      slurm_uid:
        type: int
        default: 64030
        description: The id of the user and the group `slurm`.
      slurm_partitions:
        type: list
        default:
          - name: main
            group: compute
        description: The first is the default.
        elements: dict
        options:
          name:
            type: str
            description: Its name.
            required: true
          group:
            type: str
            description: The inventory group of its nodes.
            required: true
          options:
            type: dict
            description: 'Such as `{MaxTime: "2-0"}`.'
      slurm_cgroups:
        type: bool
        description: Confines jobs to their cores, memory and GPUs. Unset, on all but Ubuntu 22.04, whose Slurm
          21.08 lacks cgroup v2.
      slurm_gpu_cores:
        type: bool
        description: Tells Slurm which socket each GPU hangs on, so that it prefers the cores beside a job's GPUs. Unset,
          on for a new node, and as it was for any other.
      slurm_settings:
        type: dict
        default: {}
        description: More lines for slurm.conf. They win over the role's own. A `Prolog` or a `HealthCheckProgram`
          runs beside the health check.
      slurm_node_options:
        type: dict
        default: {}
        description: 'More for this host''s `NodeName` line, such as `{Weight: 10}`.'
      slurm_replace_existing:
        type: bool
        default: false
        description: Consent to back up and replace the site's own slurm.conf, gres.conf, cgroup.conf and munge key,
          once its queue is empty.
