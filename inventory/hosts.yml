---
# The default inventory. Replace it with an example, and list your hosts:
#   cp inventory/roce/hosts.yml inventory/hosts.yml      (or infiniband, or efa)
all:
  children:
    controller:
    compute:
