"""Looks for placement groups that Ray cannot place, and prints them. Usage: SECONDS_TO_WATCH."""

from __future__ import annotations

import collections
import sys
import time
from collections.abc import Iterable, Mapping

STUCK = 3


def main() -> None:
    import ray

    def pending() -> dict[str, list[dict[str, float]]]:
        groups = ray.util.placement_group_table()
        return {key: list(group["bundles"].values()) for key, group in groups.items() if group["state"] == "PENDING"}

    ray.init(logging_level="ERROR", log_to_driver=False)
    earlier = pending()
    time.sleep(float(sys.argv[1]) if earlier else 0)
    bundles = [bundle for key, group in pending().items() if key in earlier for bundle in group]
    if bundles:
        free, total = _describe([ray.available_resources()]), _describe([ray.cluster_resources()])
        print(f"the program waits for {_describe(bundles)}, but Ray has {free} free, of {total}")
        sys.exit(STUCK)


def _describe(bundles: Iterable[Mapping[str, float]]) -> str:
    amounts: dict[str, float] = collections.defaultdict(float)
    for bundle in bundles:
        for name, amount in bundle.items():
            amounts[name] += amount
    return f"{amounts['CPU']:g} CPUs and {amounts['GPU']:g} GPUs"
