---
argument_specs:
  inventory:
    short_description: The health check, which drains a node whose fabric has a lasting fault
    options:
      health_enabled:
        type: bool
        default: true
        description: False removes the check, and resumes the nodes that it has drained.
      health_interval_s:
        type: int
        default: 30
        description: Between two checks.
      health_fault_s:
        type: int
        default: 60
        description: How long a fault must last before it drains the node.
      health_recover_s:
        type: int
        default: 120
        description: How long a drained node must be free of faults before it is resumed.
      health_max_drained:
        type: raw
        default: 10%
        description: The most nodes that the check keeps drained, as a count or a share of those that it runs on.
          With 0, it only reports.
      health_window_s:
        type: int
        default: 600
        description: The time over which downs and errors are counted.
      health_flap_limit:
        type: int
        default: 3
        description: A port that goes down this often in the window is flapping. 0 turns that off.
      health_error_limits:
        type: dict
        default: {}
        description: 'By how much a counter must rise in the window, on top of [the defaults](health.md#faults), as in
          `{packet_seq_err: 5000}`. 0 turns one off.'
      health_environment:
        type: dict
        default: {}
        description: 'What the check needs to run `sinfo` and `scontrol`, as in `{PATH: /opt/slurm/bin}`.'
