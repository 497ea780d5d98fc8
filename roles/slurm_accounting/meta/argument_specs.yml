---
argument_specs:
  inventory:
    short_description: slurmdbd and MariaDB on the controller
    options:
      slurm_accounting_enabled:
        type: bool
        default: false
        description: Keeps a record of finished jobs, for `sacct`.
