"""Imported by VERL itself, in every process that imports it. What does not fit is left out, and `check` says so."""

import os

from rdma_launch.verl.versions import ADAPTED_WORKERS, CPU_PLATFORM, TRANSFORMERS_ROLLOUT, cpu_feature
from rdma_launch.verl_plugin import ROLLOUT_NAME, patches


def _register_platform() -> None:
    from verl.plugin.platform.platform_manager import PlatformRegistry

    from rdma_launch.verl_plugin.cpu_platform import CpuPlatform

    PlatformRegistry.register(platform="cpu")(CpuPlatform)


def _register_rollout() -> None:
    # Imported late: some of VERL's modules ask for the platform as they load.
    from verl.workers.rollout.replica import RolloutReplicaRegistry

    def load_replica() -> type:
        from rdma_launch.verl_plugin.rollout import TransformersReplica

        return TransformersReplica

    RolloutReplicaRegistry.register(ROLLOUT_NAME, load_replica)
    patches.register_rollout_adapter(ROLLOUT_NAME, "rdma_launch.verl_plugin.rollout.TransformersAdapter")


_on_cpu = os.environ.get("VERL_PLATFORM") == "cpu"
if _on_cpu and not cpu_feature().obstacle():
    if cpu_feature() is CPU_PLATFORM:
        _register_platform()
    else:
        patches.add_the_cpu_without_platforms()
    patches.adapt_torchrun_ranks_to_the_cpu()
if not ADAPTED_WORKERS.obstacle():
    patches.adapt_training_workers(_on_cpu)
if not TRANSFORMERS_ROLLOUT.obstacle():
    _register_rollout()
