---
argument_specs:
  inventory:
    short_description: Drains a node for a disruptive change, and resumes it afterwards
    options: {}
