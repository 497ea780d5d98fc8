"""Where the plug-in enters the trainer's process: VERL builds this, as its checkpoint callback, before any worker."""

from __future__ import annotations

from typing import Any

from rdma_launch.verl.versions import NCCL_TIME
from rdma_launch.verl_plugin.nccl_time import time_training_steps
from rdma_launch.verl_plugin.queue_ports import check_queue_ports
from rdma_launch.verl_plugin.recovery import Recovery
from rdma_launch.verl_plugin.reward_choice import set_up_rewards


class Entry(Recovery):
    """A part that does not fit this VERL is left out. The head node has named it, before the program started."""

    def __init__(self, config: Any) -> None:
        check_queue_ports()
        set_up_rewards(config)
        if not NCCL_TIME.obstacle():
            time_training_steps()
        super().__init__(config)
