---
argument_specs:
  inventory:
    short_description: The system's Prometheus, with the cluster's targets and alerts
    options:
      prometheus_enabled:
        type: bool
        description: False where the site runs its own. Unset, it follows `monitoring_enabled`.
      prometheus_port:
        type: int
        default: 9090
        description: On `monitoring_server`. It listens on loopback, or with `monitoring_networks` on the cluster address.
      prometheus_retention:
        type: str
        default: 30d
        description: How long samples are kept.
      prometheus_alertmanagers:
        type: list
        default: []
        description: Where to send alerts, such as `10.0.0.5:9093`.
        elements: str
