---
rdma_fabric: null
rdma_rails: []
rdma_min_rate_gbps: null
rdma_gpus_per_node: null
rdma_address: null
rdma_node_name: null
rdma_networks: []
rdma_keep: []
rdma_replace_files: []
rdma_allow_management_rail: false
rdma_allow_reboot: false
rdma_batches:
  - 1
  - 25%
rdma_drain_timeout_s: 86400
rdma_draft_file: null
rdma_proxy: null
rdma_mirrors: []
rdma_only_mirrors: false
rdma_pip_options: []
