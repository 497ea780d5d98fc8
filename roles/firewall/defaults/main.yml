---
firewall_enabled: true
firewall_extra_ports: []
