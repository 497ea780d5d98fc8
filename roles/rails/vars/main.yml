---
_rails_addressed: "{{ _rdma_host.policy.rails | selectattr('address') | map(attribute='interface') | select | list }}"
