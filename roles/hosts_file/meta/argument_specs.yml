---
argument_specs:
  inventory:
    short_description: Every host's name, in /etc/hosts
    options:
      hosts_file_enabled:
        type: bool
        description: Unset, it follows `slurm_enabled`.
