---
time_sync_enabled: null
time_sync_servers: []
