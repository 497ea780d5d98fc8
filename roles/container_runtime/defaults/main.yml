---
container_runtime_kind: none
container_runtime_packages: []
container_runtime_folder: /var/lib/rdma-launch-enroot
