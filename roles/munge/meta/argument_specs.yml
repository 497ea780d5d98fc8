---
argument_specs:
  main:
    short_description: munge, with the controller's key on every host
    options: {}
