---
_rdma_driver_is_nvidias: "{{ rdma_driver_kind in ['mlnx_ofed', 'doca'] }}"
_rdma_driver_version: "{{ _rdma_host.settings.rdma_driver_version }}"
_rdma_driver_tarball_is_here: >-
  {{ rdma_driver_tarball is truthy and '://' not in rdma_driver_tarball
     and (_rdma_collect_into is defined or not _rdma_sources.bundle) }}
_rdma_driver_mellanox: "{{ _rdma_host.facts.interfaces | dict2items | selectattr('value.mellanox') | map(attribute='key') | list }}"

_rdma_driver_inbox_packages: >-
  {{ _rdma_packages.inbox + (_rdma_packages.efa if rdma_fabric == 'efa' else [])
     + (['rdma-core=' ~ _rdma_driver_version] if _rdma_driver_version else []) }}
_rdma_driver_packages: "{{ _rdma_packages.tools + (_rdma_driver_inbox_packages if rdma_driver_kind == 'inbox' else []) }}"

# NVIDIA's drivers load their own.
_rdma_driver_inbox_modules:
  roce: "{{ ['ib_uverbs', 'rdma_ucm'] + (['mlx5_ib'] if _rdma_driver_mellanox else []) }}"
  infiniband: [ib_uverbs, rdma_ucm, ib_umad, mlx5_ib]
  efa: [ib_uverbs, efa]
_rdma_driver_modules: "{{ _rdma_driver_inbox_modules[rdma_fabric] if rdma_driver_kind == 'inbox' else [] }}"

_rdma_driver_ofed:
  kind: "{{ rdma_driver_kind }}"
  version: "{{ _rdma_driver_version }}"
  repository: "{{ rdma_driver_repository }}"
  key: "{{ rdma_driver_key }}"
  fingerprints: "{{ rdma_driver_key_fingerprints }}"
  package: "{{ rdma_driver_package }}"
  extra_packages: "{{ rdma_driver_extra_packages }}"
  tarball: "{{ '/var/lib/rdma-launch/' ~ rdma_driver_tarball | realpath | basename if _rdma_driver_tarball_is_here else rdma_driver_tarball }}"
  sha256: "{{ rdma_driver_tarball_sha256 }}"
  installer_options: "{{ rdma_driver_installer_options }}"
  rebuild: "{{ rdma_driver_rebuild }}"
  update_firmware: "{{ rdma_driver_update_firmware }}"
  allow_reboot: "{{ rdma_allow_reboot }}"
  management_on_card: "{{ _rdma_driver_mellanox | intersect(_rdma_host.management) | length > 0 }}"
  sources: "{{ _rdma_sources }}"
