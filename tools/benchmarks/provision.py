"""Remote module runs for each host, when site.yml finds nothing to change, at 4 and at 32 hosts.

The hosts are containers with stand-in cards. `ours` is the time for a host at 32, and `baseline` that at 4.
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

from labkit.enclosure import LabError
from labkit.machines.lab import Machines
from labkit.machines.playbooks import PlaybookRun, run_playbook

SIZES = (4, 32)
TARGET = 25


def run(repeats: int) -> dict[str, Any]:
    small, large = (_measure(hosts, repeats) for hosts in SIZES)
    return {
        "name": "provision",
        "unit": "s a host",
        "ours": large["seconds_a_host"],
        "baseline": small["seconds_a_host"],
        "ratio": round(small["seconds_a_host"] / large["seconds_a_host"], 2),
        "module_runs": max(small["most_module_runs"], large["most_module_runs"]),
        "module_runs_target": TARGET,
        "by_hosts": dict(zip(map(str, SIZES), (small, large), strict=True)),
    }


def _measure(hosts: int, repeats: int) -> dict[str, Any]:
    with Machines.temporary("containers", hosts) as machines:
        print(f"Provisioning {hosts} hosts", file=sys.stderr)
        _site(machines)
        seconds = []
        for _ in range(repeats):
            started = time.monotonic()
            converged = _site(machines)
            seconds.append(time.monotonic() - started)
            if converged.changed or len(converged.module_runs) != hosts:
                raise LabError(f"the hosts had not converged:\n{converged.output[-3000:]}")
    counts = converged.module_runs.values()
    return {
        "most_module_runs": max(counts),
        "fewest_module_runs": min(counts),
        "seconds_a_host": round(statistics.median(seconds) / hosts, 2),
    }


def _site(machines: Machines) -> PlaybookRun:
    # The hosts share two cores, so a tool may wait long for its turn.
    done = run_playbook(machines, "site.yml", "--forks=8", verify_timeout_s=60)
    if done.code:
        raise LabError(f"site.yml failed:\n{done.output[-3000:]}")
    return done
