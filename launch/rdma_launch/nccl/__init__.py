"""What NCCL reads, and what it logs. Standard library only."""
