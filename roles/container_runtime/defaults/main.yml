---
container_runtime_kind: none
container_runtime_packages: []
