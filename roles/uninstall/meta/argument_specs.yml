---
argument_specs:
  inventory:
    short_description: Takes away what the other roles added, for `uninstall.yml` and `decommission.yml`
    options:
      uninstall_packages:
        type: bool
        default: true
        description: Whether `uninstall.yml` also removes the packages that the roles installed.
