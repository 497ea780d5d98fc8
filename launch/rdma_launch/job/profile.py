"""The job file's `profile`, in VERL's keys."""

from __future__ import annotations

from rdma_launch.job.model import Profile
from rdma_launch.plan import PROFILE_VARIABLE

# The attempt's own folder, so that a retry does not write over a trace.
_FOLDER = f"${{oc.env:{PROFILE_VARIABLE}}}"
_PROFILED_ROLES = ("actor_rollout_ref.actor", "actor_rollout_ref.ref", "critic")

Keys = dict[str, str | list[int]]


def ppo_profile_keys(profile: Profile) -> Keys:
    """The rollout follows the actor."""
    keys: Keys = {"tool": profile.tool, "steps": profile.steps, "save_path": _FOLDER}
    by_role = {f"{role}.profiler.{key}": value for role in _PROFILED_ROLES for key, value in _ranks(profile).items()}
    return {**{f"global_profiler.{key}": value for key, value in keys.items()}, **by_role}


def sft_profile_keys(profile: Profile) -> Keys:
    """This trainer records one span of steps."""
    keys: Keys = {"tool": profile.tool, "save_path": _FOLDER, **_ranks(profile)}
    span = [min(profile.steps), max(profile.steps)]
    return {**{f"profiler.{key}": value for key, value in keys.items()}, "trainer.profile_interval": span}


def _ranks(profile: Profile) -> Keys:
    chosen: Keys = {"all_ranks": "true"} if profile.ranks is None else {"ranks": profile.ranks}
    return {"enable": "true", **chosen}
