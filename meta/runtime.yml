---
requires_ansible: ">=2.19.0"
plugin_routing:
  modules:
    accounts: &change {action_plugin: rdma_launch.cluster.change}
    bundle: *change
    check_files: *change
    component: *change
    firewall: *change
    gpu_driver: *change
    health: *change
    kit: *change
    maintenance: *change
    ofed: *change
    python_environment: *change
    pyxis: *change
    rails: *change
    uninstall: *change
