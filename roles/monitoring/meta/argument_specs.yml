---
argument_specs:
  inventory:
    short_description: The collector of the fabric's and the jobs' metrics, and files for a site's own Prometheus
    options:
      monitoring_enabled:
        type: bool
        default: false
        description: Runs the collector, node_exporter, Prometheus and Grafana. False stops those that an earlier run started.
      monitoring_server:
        type: str
        description: The host that runs Prometheus and Grafana, as the inventory names it. Unset, the controller.
      monitoring_networks:
        type: list
        default: []
        description: Networks or addresses that may read Prometheus and node_exporter, which ask for no password, and reach Grafana.
        elements: str
      monitoring_interval_s:
        type: int
        default: 15
        description: Between readings, and between scrapes. At most 30.
      monitoring_textfile_folder:
        type: str
        default: /run/rdma-launch-metrics
        description: Where the collector writes. With the site's own node_exporter, its `--collector.textfile.directory`.
      monitoring_export_folder:
        type: path
        default: monitoring.d
        description: On the machine that runs Ansible. It gets the targets, rules and dashboards, where the site has its own
          Prometheus or Grafana.
