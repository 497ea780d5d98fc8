---
_container_runtime_packages:
  apptainer: [apptainer]
  pyxis: [enroot, nvslurm-plugin-pyxis]
