---
argument_specs:
  inventory:
    short_description: The RDMA driver and tools, and the limits on locked memory
    options:
      rdma_driver_kind:
        type: str
        default: inbox
        description: '`inbox` is the system''s rdma-core. `existing` keeps whatever the host has.'
        choices:
          - inbox
          - mlnx_ofed
          - doca
          - existing
      rdma_driver_version:
        type: raw
        description: Such as `24.10-3.2.5.0` for MLNX_OFED, or `3.2.3` for DOCA. Both need it. For `inbox` it pins
          rdma-core.
      rdma_driver_repository:
        type: str
        description: A mirror of the folder that holds the packages. Unset, NVIDIA's.
      rdma_driver_key:
        type: str
        description: The repository's key, as a URL, a path on the node or the armoured text. Unset, NVIDIA's.
      rdma_driver_key_fingerprints:
        type: list
        default: []
        description: Only these keys are trusted. A key from a plain HTTP URL needs one.
        elements: str
      rdma_driver_package:
        type: str
        description: The profile to install. Unset, `mlnx-ofed-hpc` or `doca-ofed`.
      rdma_driver_extra_packages:
        type: list
        default: []
        description: Installed with the driver.
        elements: str
      rdma_driver_tarball:
        type: str
        description: MLNX_OFED's tarball in place of a repository, as a URL or a path on the machine that runs Ansible.
      rdma_driver_tarball_sha256:
        type: str
        description: Its checksum. A tarball needs one.
      rdma_driver_installer_options:
        type: list
        default: []
        description: More arguments for `mlnxofedinstall`.
        elements: str
      rdma_driver_rebuild:
        type: bool
        description: Builds the modules for the running kernel, from a tarball or DOCA. Unset, on RHEL only, and for
          DOCA only before 3.2; DKMS does it elsewhere.
      rdma_driver_kernels:
        type: list
        default: []
        description: Kernel series to accept besides the system's own, such as `"6.8"`, once NVIDIA's release notes
          list them. The GPU driver follows it too.
        elements: str
      rdma_driver_update_firmware:
        type: bool
        default: false
        description: Flashes the cards when the driver is installed. It takes a reboot.
