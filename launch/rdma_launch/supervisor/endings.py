"""What an agent's news means for the attempt, and what really lay behind a failure once all news is in."""

from __future__ import annotations

import signal
from collections.abc import Mapping, Sequence
from dataclasses import replace

from rdma_launch.channel import Message
from rdma_launch.errors import name_some
from rdma_launch.processes import shell_exit_code
from rdma_launch.run.record import NODE_FAILURE, RESUME
from rdma_launch.supervisor.outcome import Outcome

PROGRAM_ERROR = "program-error"
_FROM_OUTSIDE = (128 + signal.SIGKILL, 128 + signal.SIGTERM)
_RDMA_FIXES = {
    "link-down": "Check that port's cable, transceiver and counters.",
    "pcie-acs-iommu": "Turn PCIe ACS off there, and set the IOMMU to pass-through.",
    "memlock-limit": "Set LimitMEMLOCK=infinity for slurmd, and PropagateResourceLimitsExcept=MEMLOCK.",
    "fabric-loss-or-routing": "Check the routes between rails, PFC, ECN and the traffic class.",
}
_OF_THE_NODE_THAT_LOGS_IT = ("link-down", "pcie-acs-iommu")


def ending_of(event: Message, nodes: Sequence[str]) -> Outcome | None:
    kind, node = event["kind"], event.get("node", "")
    if event.get("out_of_memory"):
        reason = f"{node}: {event['why']} as memory ran out"
        return Outcome.failed(reason, "Ask for more with `memory`, or offload less.", _FROM_OUTSIDE[0], "host-oom")
    if kind == "exited" and event["code"]:
        code = shell_exit_code(event["code"])
        killed = code in _FROM_OUTSIDE
        cause = "killed" if killed else PROGRAM_ERROR
        return Outcome.failed(f"{node}: {event['why']}", "See `logs`.", code, cause, transient=killed)
    if kind == "ray-died":
        return Outcome.failed(f"{node}: {event['why']}", "See `logs --ray`.", cause="ray-died", transient=True)
    if kind == "failed":
        return Outcome.failed(
            f"{node}: {event['reason']}", event["fix"], blamed=(node,) * event.get("node_at_fault", 0)
        )
    if kind == "lost":
        return lost([node], event["why"], nodes)
    if kind in ("agent-ended", "step-ended"):
        where = f"the agent on {event['nodes']}" if kind == "agent-ended" else "the agents"
        return Outcome.failed(f"{where} ended early", "See `logs --job`.")
    return None


def lost(dead: Sequence[str], why: str, nodes: Sequence[str]) -> Outcome:
    # When the head hears none of several others, it is the one that is cut off.
    blamed = nodes[:1] if len(dead) > 1 and set(dead) == set(nodes[1:]) else dead
    fix = f"Check {name_some(blamed)} and its network link. {RESUME}"
    return Outcome.failed(f"lost {name_some(dead)}: {why}", fix, cause=NODE_FAILURE, blamed=tuple(blamed))


def disk_full(exit_code: int = 1) -> Outcome:
    return Outcome.failed("the run folder's disk is full", f"Make room. {RESUME}", exit_code, "disk-full")


def fabric_behind(
    outcome: Outcome, errors: Mapping[str, Mapping[str, str]], ports: Mapping[str, Mapping[str, Message]]
) -> Outcome | None:
    """`errors` has, for each cause, a line from each node that logged it. `ports` are the rails at the end."""
    down = {
        node: f"{rail} is {port['state']}"
        for node, rails in ports.items()
        for rail, port in rails.items()
        if port["state"] != "ACTIVE"
    }
    # A port that came back, with no transfer failing, did no harm.
    if not down and not errors.keys() - {"link-down"}:
        return None
    evidence = {**errors, **({"link-down": down} if down else {})}
    cause = next(cause for cause in _RDMA_FIXES if cause in evidence)
    node, line = next(iter(evidence[cause].items()))
    alone = cause in _OF_THE_NODE_THAT_LOGS_IT and len(evidence[cause]) == 1
    reason = f"RDMA failed on {node} ({line}); {outcome.reason}"
    failed = Outcome.failed(reason, _RDMA_FIXES[cause], outcome.exit_code, cause, (node,) * alone, transient=True)
    return replace(failed, rdma_error=True)
