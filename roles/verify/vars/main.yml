---
_verify_partner: "{{ _verify_partners[inventory_hostname] | default(inventory_hostname) }}"
