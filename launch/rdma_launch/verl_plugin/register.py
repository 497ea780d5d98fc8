"""Imported by VERL itself, in every process that imports it."""

import os

from verl.plugin.platform.platform_manager import PlatformRegistry

from rdma_launch.verl_plugin import ROLLOUT_NAME, private
from rdma_launch.verl_plugin.cpu_platform import CpuPlatform


def _register_rollout() -> None:
    # Imported late: some of VERL's modules ask for the platform as they load.
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    def load_replica() -> type:
        from rdma_launch.verl_plugin.rollout import TransformersReplica

        return TransformersReplica

    RolloutReplicaRegistry.register(ROLLOUT_NAME, load_replica)
    private.register_rollout_adapter(ROLLOUT_NAME, "rdma_launch.verl_plugin.rollout.TransformersAdapter")


PlatformRegistry.register(platform="cpu")(CpuPlatform)
private.adapt_training_workers(on_cpu=os.environ.get("VERL_PLATFORM") == "cpu")
_register_rollout()
