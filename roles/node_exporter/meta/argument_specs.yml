---
argument_specs:
  inventory:
    short_description: The system's node_exporter, on each host's cluster address
    options:
      node_exporter_enabled:
        type: bool
        description: False where the site runs its own. Unset, it follows `monitoring_enabled`.
      node_exporter_port:
        type: int
        default: 9100
        description: Also that of the site's own.
