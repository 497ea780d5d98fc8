---
gpu_driver_version: null
gpu_driver_modules: open
gpu_driver_gpudirect: dmabuf
gpu_driver_fabric_manager: null
gpu_driver_repository: null
gpu_driver_key: null
gpu_driver_key_fingerprints: []
gpu_driver_extra_packages: []
