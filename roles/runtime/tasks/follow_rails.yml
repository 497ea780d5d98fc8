---
# Only these two keys: the rest may name an environment that is not built yet.
- name: State the node's new class and cards for the launcher
  rdma_launch.cluster.component:
    name: site-file
    files:
      - path: /etc/rdma-launch/site.yaml
        content: "{{ _runtime_followed | rdma_launch.cluster.stated | to_nice_json(indent=2, sort_keys=false) }}\n"
  vars:
    _runtime_followed: "{{ _rdma_host.facts.site_file | combine({'dscp': _runtime_site.dscp, 'hcas': _runtime_site.hcas}) }}"
  when: _rdma_host.facts.site_file is truthy and 'fabric' in _rdma_host.parts
