---
argument_specs:
  inventory:
    short_description: Accounts with the same ids on every host
    options:
      accounts_users:
        type: list
        default: []
        description: Users to create. None is ever renumbered or removed. Leave it empty with LDAP.
        elements: dict
        options:
          name:
            type: str
            description: The login name.
            required: true
          uid:
            type: int
            description: The user id.
            required: true
          gid:
            type: int
            description: Unset, the user id.
          home:
            type: str
            description: Unset, the system's default.
