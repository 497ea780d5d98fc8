---
uninstall_packages: true
