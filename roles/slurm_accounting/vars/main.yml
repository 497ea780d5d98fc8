---
_slurm_accounting_database_settings:
  debian: /etc/mysql/mariadb.conf.d
  redhat: /etc/my.cnf.d
