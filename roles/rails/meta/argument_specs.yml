---
argument_specs:
  inventory:
    short_description: Each rail's QoS, MTU and addressing, now and after every boot or driver restart
    options: {}
