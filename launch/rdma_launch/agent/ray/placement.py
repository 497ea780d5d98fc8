"""Looks for actors and placement groups that Ray has no room for, and prints them. Usage: SECONDS_TO_WATCH."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Iterable, Mapping

from rdma_launch.agent.ray.private import actors_without_a_process

STUCK = 3


def main() -> None:
    """Exit with STUCK, and say why, if the same work waits both now and after the given time."""
    import ray

    ray.init(logging_level="ERROR", log_to_driver=False)
    groups, actors = _waiting_groups(), _waiting_actors()
    time.sleep(float(sys.argv[1]) if groups or actors else 0)
    bundles = [bundle for key, group in _waiting_groups().items() if key in groups for bundle in group]
    actors &= _waiting_actors()
    if bundles or actors:
        wanted = _describe(bundles) if bundles else f"room for {len(actors)} actor(s)"
        free, total = _describe([ray.available_resources()]), _describe([ray.cluster_resources()])
        print(f"the program waits for {wanted}, but Ray has {free} free, of {total}")
        sys.exit(STUCK)


def _waiting_groups() -> dict[str, list[dict[str, float]]]:
    import ray

    groups = ray.util.placement_group_table()
    return {key: list(group["bundles"].values()) for key, group in groups.items() if group["state"] == "PENDING"}


def _waiting_actors() -> set[str]:
    """While a CPU is free, an actor without a process is only slow to start."""
    import ray

    if ray.available_resources().get("CPU", 0) >= 1:
        return set()
    return actors_without_a_process()


def _describe(bundles: Iterable[Mapping[str, float]]) -> str:
    amounts: dict[str, float] = collections.defaultdict(float)
    for bundle in bundles:
        for name, amount in bundle.items():
            amounts[name] += amount
    return f"{amounts['CPU']:g} CPUs and {amounts['GPU']:g} GPUs"
