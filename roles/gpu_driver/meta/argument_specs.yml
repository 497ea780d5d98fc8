---
argument_specs:
  inventory:
    short_description: NVIDIA's GPU driver, Fabric Manager and GPUDirect
    options:
      gpu_driver_version:
        type: raw
        description: Such as `580.95.05`. Unset, the role does nothing.
      gpu_driver_modules:
        type: str
        default: open
        description: The kind of kernel modules.
        choices:
          - open
          - proprietary
      gpu_driver_gpudirect:
        type: str
        default: dmabuf
        description: DMA-BUF needs the open modules; nvidia-peermem needs MLNX_OFED or DOCA.
        choices:
          - dmabuf
          - peermem
      gpu_driver_fabric_manager:
        type: bool
        description: Unset, wherever there are NVSwitches. Those behind a ConnectX bridge, as on HGX B200, also get
          `nvlsm`.
      gpu_driver_repository:
        type: str
        description: A mirror of the CUDA repository for this system. Unset, NVIDIA's.
      gpu_driver_key:
        type: str
        description: As `rdma_driver_key`.
      gpu_driver_key_fingerprints:
        type: list
        default: []
        description: Only these keys are trusted. Unset, NVIDIA's.
        elements: str
      gpu_driver_extra_packages:
        type: list
        default: []
        description: Installed with the driver.
        elements: str
