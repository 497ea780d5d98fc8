"""A software libibverbs, and a small cluster around it, so that real NCCL runs its RDMA transport with no card."""
