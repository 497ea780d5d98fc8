---
_kit_due: "{{ not _kit_installed | default(false) and _rdma_purpose not in ['bundle', 'uninstall'] }}"
