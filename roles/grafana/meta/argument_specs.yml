---
argument_specs:
  inventory:
    short_description: Grafana, with the two dashboards
    options:
      grafana_enabled:
        type: bool
        description: False where the site runs its own. Unset, it follows `prometheus_enabled`.
      grafana_port:
        type: int
        default: 3000
        description: On the cluster address of `monitoring_server`.
      grafana_admin_password:
        type: str
        no_log: true
        description: For the user `admin`, at Grafana's first start. Unset, a random one, in `/etc/grafana/admin-password`.
      grafana_repository:
        type: str
        description: A mirror of Grafana's repository; on apt, with the suite `stable` and the component `main`.
      grafana_key:
        type: str
        description: The repository's key, as a URL, a path on the host or the armoured text. Unset, its `gpg.key`.
      grafana_key_fingerprints:
        type: list
        default: [B53AE77BADB630A683046005963FA27710458545]
        description: Only these keys are trusted.
        elements: str
