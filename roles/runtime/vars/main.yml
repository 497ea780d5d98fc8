---
_runtime_has_launcher: "{{ 'login' in _rdma_host.parts or _rdma_collect_into is defined }}"
_runtime_has_verl: "{{ runtime_verl | bool and (_runtime_has_launcher or 'compute' in _rdma_host.parts) }}"
_runtime_python: "{{ {'debian': '/usr/bin/python3', 'redhat': '/usr/bin/python3.11'}[_rdma_host.family] }}"
_runtime_verl_requirements: >-
  {{ (runtime_verl_requirements or lookup('rdma_launch.cluster.kit', 'verl')) + runtime_verl_extra_requirements }}
# New pins make a new folder, so running and queued jobs keep theirs.
_runtime_verl_path: /opt/rdma-launch/verl-{{ (([runtime_verl_python] + _runtime_verl_requirements) | join('\n') | hash('sha256'))[:12] }}

_runtime_min_gbps: "{{ [_rdma_host.settings.verify_min_bandwidth_gbps, 0] | max }}"
# Until the rails have had their turn, as in a run with tags, jobs keep the class that the node's PFC is for.
_runtime_dscp: >-
  {{ _rdma_host.facts.applied_dscp
     if _rails_state.pending | default([]) and _rdma_host.facts.applied_dscp is not none and not ansible_check_mode
     else _rdma_host.settings.roce_dscp }}
_runtime_site:
  format: 1
  fabric: "{{ _rdma_host.policy.fabric | default(none) }}"
  rdma: "{{ 'off' if _rdma_rollback | default(false) else none }}"
  hcas: "{{ _rails_state.hcas | default([]) if _rdma_host.policy.rails | default([]) and rdma_fabric != 'efa' else [] }}"
  dscp: "{{ _runtime_dscp if rdma_fabric == 'roce' else none }}"
  min_rate_gbps: "{{ _rdma_host.settings.rdma_min_rate_gbps }}"
  min_bandwidth_gbps: "{{ _runtime_min_gbps if _runtime_min_gbps != 100 else none }}"
  interface: "{{ runtime_interface }}"
  env: "{{ runtime_env }}"
  python: "{{ _runtime_verl_path ~ '/bin/python' if runtime_verl | bool else runtime_python }}"
  cpus_per_gpu: "{{ _rdma_host.settings.runtime_cpus_per_gpu }}"
  memory_per_gpu_mib: "{{ _rdma_host.settings.runtime_memory_per_gpu_mib }}"
