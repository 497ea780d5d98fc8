---
slurm_accounting_enabled: false
