"""Which way a VERL job's rewards take."""

from __future__ import annotations

import os
from typing import Any

import verl

from rdma_launch.preflight.verl_rules import KNOWN_VERSION
from rdma_launch.reward.link import Inbox
from rdma_launch.reward.roster import RewardError
from rdma_launch.verl_plugin.news import tell


def set_up_rewards(config: Any) -> None:
    requested = config.rdma_launch.reward_transport
    obstacle = (
        "the job says `reward_transport: stock`" if requested == "stock" else obstacle_in(config, verl.__version__)
    )
    if obstacle and requested not in ("auto", "stock"):
        raise RewardError(f"`reward_transport: {requested}` cannot be used: {obstacle}. Write `auto`.")
    if obstacle:
        tell(rewards={"used": "stock", "reason": obstacle, "warning": requested == "auto"})
        return
    # Only now: on another VERL, these imports may fail.
    from rdma_launch.verl_plugin.reward_trainer import TrainerRewards

    # A reward model that shares the GPUs scores at the trainer's own call, so there is nothing to gather.
    model = config.reward.reward_model
    scorers = config.reward.num_workers if not model.enable or model.enable_resource_pool else 0
    inbox, reason = _open(requested, scorers + config.actor_rollout_ref.rollout.agent.num_workers)
    if not scorers:
        reason += "; it only wakes the trainer, which calls a colocated reward model itself"
    TrainerRewards(inbox, reason, bool(scorers), requested != "auto", config.rdma_launch.require_rdma).install()


def obstacle_in(config: Any, version: str) -> str | None:
    if version != KNOWN_VERSION:
        return f"the plug-in knows VERL {KNOWN_VERSION}, and this is {version}"
    if config.trainer.v1.trainer_mode != "sync":
        return "an asynchronous trainer keeps unused rewards in TransferQueue's checkpoint"
    if config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class"):
        return "the job has an agent loop manager of its own"
    return None


def _open(requested: str, senders: int) -> tuple[Inbox, str]:
    host, reason = os.environ["RDMA_LAUNCH_NODE_ADDRESS"], "the job names it"
    if requested != "collective":
        try:
            # No spinning: this thread shares the trainer's interpreter.
            return Inbox(senders, "ucx", host, spin_s=0), reason if requested == "ucx" else "it is the fastest here"
        except RewardError as error:
            if requested == "ucx":
                raise
            reason = str(error)
    return Inbox(senders, "collective", host), reason
