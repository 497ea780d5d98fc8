---
rdma_driver_kind: inbox
rdma_driver_version: null
rdma_driver_repository: null
rdma_driver_key: null
rdma_driver_key_fingerprints: []
rdma_driver_package: null
rdma_driver_extra_packages: []
rdma_driver_tarball: null
rdma_driver_tarball_sha256: null
rdma_driver_installer_options: []
rdma_driver_rebuild: null
rdma_driver_kernels: []
rdma_driver_update_firmware: false
