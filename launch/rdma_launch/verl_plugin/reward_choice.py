"""Which way a VERL job's rewards take."""

from __future__ import annotations

import importlib
import os
from typing import Any

from rdma_launch.protocol import RewardsChosen, emit
from rdma_launch.reward.link import Inbox
from rdma_launch.reward.senders import RewardError
from rdma_launch.verl.versions import FAST_REWARDS
from rdma_launch.verl_plugin import patches


def set_up_rewards(config: Any) -> None:
    requested = config.rdma_launch.reward_transport
    obstacle = "the job says `reward_transport: stock`" if requested == "stock" else obstacle_in(config)
    if obstacle and requested not in ("auto", "stock"):
        raise RewardError(f"`reward_transport: {requested}` cannot be used: {obstacle}. Write `auto`.")
    if obstacle:
        emit(RewardsChosen("stock", obstacle, warning=requested == "auto"))
        return
    from rdma_launch.verl_plugin.reward_trainer import TrainerRewards

    scorers, agent_workers = _count_senders(config)
    # No spinning: this thread shares the trainer's interpreter.
    options = {"spin_s": 0} if requested in ("auto", "ucx") else {}
    inbox = Inbox(scorers + agent_workers, requested, os.environ["RDMA_LAUNCH_NODE_ADDRESS"], **options)
    reason = inbox.reason if requested == "auto" else "the job names it"
    if not scorers:
        reason += "; it only wakes the trainer, which calls a colocated reward model itself"
    TrainerRewards(inbox, reason, bool(scorers), requested != "auto", config.rdma_launch.require_rdma).install()


def obstacle_in(config: Any) -> str | None:
    """Return why fast rewards do not fit this job. Nothing of VERL has been replaced by then."""
    try:
        if obstacle := FAST_REWARDS.obstacle() or _obstacle_in_the_job(config):
            return obstacle
        importlib.import_module("rdma_launch.verl_plugin.reward_trainer")
        _count_senders(config)
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        return f"this VERL is laid out otherwise ({str(error).splitlines()[0]})"
    return None


def _count_senders(config: Any) -> tuple[int, int]:
    """Return the numbers of scorers and of agent workers."""
    # A reward model that shares the GPUs scores at the trainer's own call, so there is nothing to gather.
    model = config.reward.reward_model
    scorers = config.reward.num_workers if not model.enable or model.enable_resource_pool else 0
    return scorers, config.actor_rollout_ref.rollout.agent.num_workers


def _obstacle_in_the_job(config: Any) -> str | None:
    if config.trainer.v1.trainer_mode != "sync":
        return "an asynchronous trainer keeps unused rewards in TransferQueue's checkpoint"
    if config.actor_rollout_ref.rollout.agent.get("agent_loop_manager_class"):
        return "the job has an agent loop manager of its own"
    if not patches.runs_verls_task_runner():
        return "the program has a task runner of its own, which may start other workers"
    return None
