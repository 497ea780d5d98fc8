---
_roce_hosts: >-
  {{ _rdma_cluster.members | dict2items | selectattr('value.policy') | selectattr('value.policy.fabric', 'eq', 'roce')
     | map(attribute='key') | list }}
# Ansible skips *.cfg files in an inventory folder.
_roce_folder: "{{ roce_switch_folder or (inventory_dir | default('.', true)) ~ '/switches.d' }}"
_roce_qos: "{{ _rdma_host.policy.qos }}"
_roce_switch_mtu: "{{ [9214, _rdma_host.policy.mtu or 0] | max }}"
