"""How a VERL job's GPUs are shared among its pools: the trainer, and each part that has GPUs of its own.

`settings` maps VERL's dotted keys, without Hydra's prefixes, to their values as text.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from rdma_launch.verl.rules import Lookup

_VERLS_GPUS_PER_NODE = 8
# Each section that can have GPUs of its own, and the key and value that give it some.
_POOLS = {
    "rollout": None,  # Only the fully asynchronous and one-step-off programs have it.
    "actor_rollout_ref.rollout": ("trainer.v1.trainer_mode", "separate_async"),
    "reward.reward_model": ("reward.reward_model.enable_resource_pool", "true"),
    "reward_model": ("reward_model.enable_resource_pool", "true"),
    "distillation": ("distillation.enabled", "true"),
}


@dataclass(frozen=True)
class Pool:
    """Describes a set of GPUs that VERL reserves for one part of the job, the same number on each of its nodes."""

    # The section that has its `nnodes` and `n_gpus_per_node`.
    key: str
    nodes: int
    gpus_per_node: int

    @property
    def gpus(self) -> int:
        return self.nodes * self.gpus_per_node

    @property
    def counts(self) -> dict[str, str]:
        return {f"{self.key}.nnodes": str(self.nodes), f"{self.key}.n_gpus_per_node": str(self.gpus_per_node)}


def pools_turned_on(value: Lookup) -> list[str]:
    """Return the sections whose `nnodes` and `n_gpus_per_node` are GPUs beside the trainer's."""
    return [key for key, switch in _POOLS.items() if not switch or str(value(switch[0])).lower() == switch[1]]


def pools_of(settings: Mapping[str, str], nodes: int, gpus_per_node: int, on_cpu: bool = False) -> list[Pool]:
    """Return the job's pools, the trainer's first. Its counts default to what the others leave."""
    others = separate_pools(settings, gpus_per_node)
    stated_nodes, stated_gpus = _count(settings, "trainer.nnodes"), _count(settings, "trainer.n_gpus_per_node")
    if on_cpu:
        # Pretend GPUs never run out, so pools share nodes only where there are too few.
        left = nodes - sum(pool.nodes for pool in others)
        default = Pool("trainer", left if left > 0 else nodes, gpus_per_node or 1)
    else:
        shapes = [it for choose in (min, max) for it in _shapes_left(others, nodes, gpus_per_node, choose)]
        fitting = [it for it in shapes if it.nodes >= stated_nodes and it.gpus_per_node >= stated_gpus]
        default = max(
            fitting,
            key=lambda it: ((stated_nodes or it.nodes) * (stated_gpus or it.gpus_per_node), -it.nodes),
            default=Pool("trainer", nodes, gpus_per_node),  # Nothing is left, which `check` then says.
        )
    return [Pool("trainer", stated_nodes or default.nodes, stated_gpus or default.gpus_per_node), *others]


def separate_pools(settings: Mapping[str, str], gpus_per_node: int) -> list[Pool]:
    """Return the pools beside the trainer's."""
    pools = []
    for key in pools_turned_on(settings.get):
        stated_gpus = _count(settings, f"{key}.n_gpus_per_node")
        default = min(gpus_per_node or 1, _VERLS_GPUS_PER_NODE)
        if key == "actor_rollout_ref.rollout":  # In VERL, this one follows the trainer.
            default = _count(settings, "trainer.n_gpus_per_node") or gpus_per_node or 1
        # The programs with a top-level `rollout` give it one node by default.
        implied = key == "rollout" and stated_gpus and "rollout.nnodes" not in settings
        if nodes := 1 if implied else _count(settings, f"{key}.nnodes"):
            pools.append(Pool(key, nodes, stated_gpus or default))
    return pools


def allocation_for(settings: Mapping[str, str], gpus_per_node: int | None = None) -> tuple[int, int]:
    """Return the `nodes` and `gpus_per_node` that hold every pool, for settings that state the trainer's counts.

    Without `gpus_per_node`, small pools share a node of up to eight GPUs, as they do in VERL's own scripts.
    """
    trainer_gpus = _count(settings, "trainer.n_gpus_per_node") or gpus_per_node or _VERLS_GPUS_PER_NODE
    trainer = Pool("trainer", _count(settings, "trainer.nnodes") or 1, trainer_gpus)
    pools = [trainer, *separate_pools(settings, gpus_per_node or _VERLS_GPUS_PER_NODE)]
    largest = max(gpus_per_node or _VERLS_GPUS_PER_NODE, *(pool.gpus_per_node for pool in pools))
    nodes = max(_nodes_needed(pools, largest), *(pool.nodes for pool in pools))
    return nodes, largest if gpus_per_node else gpus_needed(pools, nodes)


def gpus_needed(pools: Sequence[Pool], nodes: int) -> int:
    """Return the fewest GPUs that each of this many nodes must have, to hold the pools."""
    gpus = max(-(-sum(pool.gpus for pool in pools) // nodes), *(pool.gpus_per_node for pool in pools))
    while _free_after(pools, nodes, gpus, min) is None:
        gpus += 1
    return gpus


def _nodes_needed(pools: Sequence[Pool], gpus_per_node: int) -> int:
    plenty = sum(pool.nodes for pool in pools)
    free = _free_after(pools, plenty, gpus_per_node, min)
    assert free is not None
    return plenty - free[gpus_per_node]


def _shapes_left(pools: Sequence[Pool], nodes: int, gpus_per_node: int, choose: Callable[..., int]) -> list[Pool]:
    """Return the pools that the trainer could have beside these. It needs as many GPUs on each of its nodes."""
    free = _free_after(pools, nodes, gpus_per_node, choose) or Counter()
    return [Pool("trainer", sum(free[it] for it in free if it >= gpus), gpus) for gpus in free if gpus]


def _free_after(
    pools: Sequence[Pool], nodes: int, gpus_per_node: int, choose: Callable[..., int]
) -> Counter[int] | None:
    """Return how many nodes have each number of free GPUs, or None where the pools do not fit.

    With `min` the pools fill the fullest nodes, and with `max` they spread over the emptiest.
    """
    free = Counter({gpus_per_node: nodes})
    for pool in sorted(pools, key=lambda it: -it.gpus_per_node):
        unplaced = pool.nodes
        while unplaced:
            room = choose((it for it in free if it >= pool.gpus_per_node), default=None)
            if room is None:
                return None
            placed = min(unplaced, free[room]) if choose is max or room < 2 * pool.gpus_per_node else 1
            free = free - Counter({room: placed}) + Counter({room - pool.gpus_per_node: placed})
            unplaced -= placed
    return free


def _count(settings: Mapping[str, str], key: str) -> int:
    """Return a key's count, or zero where it is unset or no plain number."""
    text = settings.get(key) or ""
    return int(text) if re.fullmatch(r"[0-9]{1,5}", text) else 0
