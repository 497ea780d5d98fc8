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
        description: Unset, `apptainer`; or `enroot`, `nvslurm-plugin-pyxis` and [what enroot needs](containers.md#setting-up-pyxis).
        elements: str
      container_runtime_folder:
        type: str
        default: /var/lib/rdma-launch-enroot
        description: Where enroot unpacks images, in a subfolder for each user. It must be on each node's own disk.
