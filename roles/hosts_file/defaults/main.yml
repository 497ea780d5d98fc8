---
hosts_file_enabled: null
