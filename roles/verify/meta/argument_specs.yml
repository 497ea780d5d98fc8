---
argument_specs:
  inventory:
    short_description: Checks every node, and sends real traffic between neighbours
    options:
      verify_traffic:
        type: bool
        default: true
        description: False checks each node alone.
      verify_min_bandwidth_gbps:
        type: float
        default: 100
        description: What `ib_write_bw` must reach on each rail. A 100 Gb/s link carries about 92.
      verify_timeout_s:
        type: int
        default: 10
        description: The time limit of each traffic tool.
      verify_settle_s:
        type: int
        default: 120
        description: How long a port or slurmd may take to come back after a change.
      verify_drain:
        type: bool
        default: true
        description: Whether `site.yml` drains a node in service that fails. A new node waits until it passes in any case.
      verify_ignore:
        type: list
        default: []
        description: Ids of findings that only warn.
        elements: str
      verify_report_file:
        type: path
        description: Also writes the verdict as JSON, on the machine that runs Ansible.
