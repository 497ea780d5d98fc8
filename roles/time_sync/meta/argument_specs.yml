---
argument_specs:
  inventory:
    short_description: chrony, with the controller as the cluster's clock
    options:
      time_sync_enabled:
        type: bool
        description: Unset, it follows `slurm_enabled`.
      time_sync_servers:
        type: list
        default: []
        description: NTP servers for the controller, besides the system's own.
        elements: str
