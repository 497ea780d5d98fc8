---
argument_specs:
  inventory:
    short_description: munge, with the controller's key on every host
    options: {}
