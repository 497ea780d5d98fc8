"""The program of `rdma-launch bench reward`. The first node aggregates, and each other node sends."""
