---
_time_sync_chrony:
  debian: {file: /etc/chrony/chrony.conf, service: chrony}
  redhat: {file: /etc/chrony.conf, service: chronyd}
