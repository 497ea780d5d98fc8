---
_container_runtime_packages:
  apptainer: [apptainer]
  pyxis: [enroot, nvslurm-plugin-pyxis]

_container_runtime_here: "{{ _rdma_collect_into is defined or _rdma_host.parts | intersect(['login', 'compute']) | length > 0 }}"
_container_runtime_pyxis: "{{ container_runtime_kind == 'pyxis' and _container_runtime_here }}"
# The host that builds a bundle need have no GPU of its own.
_container_runtime_gpus: >-
  {{ (_rdma_host.facts.gpus > 0 and 'compute' in _rdma_host.parts) if _rdma_collect_into is not defined
     else (_rdma_host.facts.gpus or _rdma_host.settings.gpu_driver_version or _rdma_host.settings.rdma_gpus_per_node) is truthy }}
# By where they come from: the system, enroot's releases, and NVIDIA's repository.
_container_runtime_helpers: >-
  {{ [['squashfuse', 'fuse-overlayfs'], ['enroot+caps']] + ([['libnvidia-container-tools']] if _container_runtime_gpus else []) }}
