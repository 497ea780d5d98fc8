---
argument_specs:
  inventory:
    short_description: RoCE's QoS policy, and the switch settings that match it
    options:
      roce_priority:
        type: int
        default: 3
        description: The lossless priority. It must be the DSCP divided by 8.
      roce_dscp:
        type: int
        default: 26
        description: The DSCP of RDMA traffic. Jobs get their `NCCL_IB_TC` from it.
      roce_cnp_priority:
        type: int
        default: 6
        description: The priority of congestion notices.
      roce_cnp_dscp:
        type: int
        default: 48
        description: The DSCP of congestion notices.
      roce_pfc:
        type: bool
        default: true
        description: False is for a fabric that relies on ECN alone.
      roce_mtu:
        type: int
        default: 4200
        description: The rails' Ethernet MTU. From 4192 up, RDMA gets its 4096.
      roce_tool:
        type: str
        default: auto
        description: '`auto` takes `mlnx_qos` where there is one. `none` is for a card with no DCB, such as a virtual
          function.'
        choices:
          - auto
          - mlnx_qos
          - dcb
          - none
      roce_soft:
        type: bool
        default: false
        description: Makes a Soft-RoCE device on each rail, for trials without RDMA cards.
      roce_switch_folder:
        type: path
        description: Where the switch settings are written, on the machine that runs Ansible. Unset, `switches.d`
          beside the inventory.
      roce_switch_ports:
        type: dict
        default:
          cumulus:
            - swp1-32
          sonic:
            - Ethernet0
          eos:
            - Ethernet1/1-32/1
        description: The ports to name in them, for each kind of switch.
