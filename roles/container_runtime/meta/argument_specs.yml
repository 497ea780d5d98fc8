---
argument_specs:
  inventory:
    short_description: Apptainer, or pyxis with enroot
    options:
      container_runtime_kind:
        type: str
        default: none
        description: Only Debian 13 and EPEL have Apptainer; add the others' repository to `rdma_mirrors`.
        choices:
          - none
          - apptainer
          - pyxis
      container_runtime_packages:
        type: list
        default: []
        description: Unset, `apptainer`, or `enroot` and `nvslurm-plugin-pyxis`.
        elements: str
