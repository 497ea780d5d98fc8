---
argument_specs:
  inventory:
    short_description: The cluster's ports, open to its members
    options:
      firewall_enabled:
        type: bool
        default: true
        description: False adds nothing to the firewall, and removes what an earlier run added.
      firewall_extra_ports:
        type: list
        default: []
        description: More ports to open, such as `tcp/9400` or `udp/5000-5010`.
        elements: str
