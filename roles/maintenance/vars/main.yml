---
_maintenance_plans:
  - "{{ _rdma_driver_plan | default({}) }}"
  - "{{ _gpu_driver_plan | default({}) }}"
  - "{{ _rails_state | default({}) }}"
_maintenance_disruptive: "{{ _rdma_purpose == 'decommission' or _maintenance_plans | map(attribute='disruptive', default=false) is any }}"
