---
_gpu_driver_options:
  version: "{{ _rdma_host.settings.gpu_driver_version }}"
  modules: "{{ gpu_driver_modules }}"
  gpudirect: "{{ gpu_driver_gpudirect }}"
  fabric_manager: "{{ gpu_driver_fabric_manager }}"
  repository: "{{ gpu_driver_repository }}"
  key: "{{ gpu_driver_key }}"
  fingerprints: "{{ gpu_driver_key_fingerprints }}"
  extra_packages: "{{ gpu_driver_extra_packages }}"
  allow_reboot: "{{ rdma_allow_reboot }}"
  sources: "{{ _rdma_sources }}"
