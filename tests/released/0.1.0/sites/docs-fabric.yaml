{"format": 1, "fabric": "roce", "hcas": ["mlx5_0", "mlx5_1"], "dscp": 26, "min_rate_gbps": 400}
