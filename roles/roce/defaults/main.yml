---
roce_priority: 3
roce_dscp: 26
roce_cnp_priority: 6
roce_cnp_dscp: 48
roce_pfc: true
roce_mtu: 4200
roce_tool: auto
roce_soft: false
roce_switch_folder: null
roce_switch_ports:
  cumulus:
    - swp1-32
  sonic:
    - Ethernet0
  eos:
    - Ethernet1/1-32/1
