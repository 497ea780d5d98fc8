---
argument_specs:
  inventory:
    short_description: IPoIB, and opensm on the hosts of the group `subnet_manager`
    options:
      infiniband_ipoib:
        type: bool
        default: false
        description: Loads IPoIB. A rail with an `address` needs it.
