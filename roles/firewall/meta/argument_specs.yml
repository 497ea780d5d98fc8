---
argument_specs:
  inventory:
    short_description: The cluster's ports, open to its own networks
    options:
      firewall_enabled:
        type: bool
        default: true
        description: False leaves the firewall alone.
      firewall_extra_ports:
        type: list
        default: []
        description: More ports to open, such as `tcp/9400` or `udp/5000-5010`.
        elements: str
