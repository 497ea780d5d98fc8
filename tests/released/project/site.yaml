{
  "format": 1,
  "fabric": "infiniband",
  "rdma": "on",
  "hcas": ["mlx5_0", "mlx5_1:1"],
  "min_rate_gbps": 400,
  "min_bandwidth_gbps": 340,
  "interface": "eth0",
  "env": {"NCCL_CROSS_NIC": "0"},
  "python": "/srv/env/bin/python",
  "cpus_per_gpu": 2,
  "memory_per_gpu_mib": 4096
}
