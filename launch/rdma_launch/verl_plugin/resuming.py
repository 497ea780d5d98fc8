"""Makes VERL go on from a checkpoint as the job says. VERL imports this in every process of a `verl` job.

Each load holds the checkpoint against the job, so a retry does just what the attempt before it did.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rdma_launch.verl.versions import (
    FSDP_CHECKPOINTS,
    FSDP_SETTINGS,
    MEGATRON_CHECKPOINTS,
    MEGATRON_SETTINGS,
    RAY_TRAINER,
    RAY_TRAINER_LOOP,
    SFT_LOOP,
    SFT_TRAINER,
    V1_LOOP,
    V1_TRAINER,
    Feature,
)
from rdma_launch.verl_plugin import optimizer_settings, training_loop
from rdma_launch.verl_plugin.on_import import when_imported


def _patch_where_it_fits(module: str, feature: Feature, patch: Callable[[Any], None]) -> None:
    when_imported(module, lambda loaded: None if feature.obstacle() else patch(loaded))


_patch_where_it_fits(FSDP_CHECKPOINTS, FSDP_SETTINGS, optimizer_settings.patch_fsdp)
_patch_where_it_fits(MEGATRON_CHECKPOINTS, MEGATRON_SETTINGS, optimizer_settings.patch_megatron)
_patch_where_it_fits(V1_TRAINER, V1_LOOP, training_loop.patch_v1_trainer)
_patch_where_it_fits(RAY_TRAINER, RAY_TRAINER_LOOP, training_loop.patch_ray_trainer)
_patch_where_it_fits(SFT_TRAINER, SFT_LOOP, training_loop.patch_sft_trainer)
