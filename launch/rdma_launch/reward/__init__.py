"""Brings many scorers' rewards to one aggregator. It needs NumPy, and nothing of VERL. See docs/rewards.md."""

from rdma_launch.reward.aggregator import Aggregator, Batch, Sender
from rdma_launch.reward.senders import Address, RewardError

__all__ = ["Address", "Aggregator", "Batch", "RewardError", "Sender"]
