"""Why a job cannot have RDMA, or cannot start."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rdma_launch.errors import name_some


@dataclass(frozen=True)
class Fault:
    cause: str
    message: str
    fix: str
    # The nodes that another attempt should avoid.
    blamed: tuple[str, ...] = ()


def of_nodes(faults: Mapping[str, Fault], node_count: int) -> Fault:
    """One fault for the job. What every node has is the job's or the site's, and no node's."""
    first = next(iter(faults.values()))
    alike = [node for node, fault in faults.items() if fault.message == first.message]
    others = f" ({len(faults) - len(alike)} more nodes have other faults)" if len(faults) > len(alike) else ""
    blamed = tuple(faults) if len(faults) < node_count else ()
    return Fault(first.cause, f"{name_some(alike)}: {first.message}{others}", first.fix, blamed)


def combined(faults: Iterable[Fault]) -> Fault | None:
    """The first that blames a node speaks for all."""
    found = sorted(faults, key=lambda fault: not fault.blamed)
    if not found:
        return None
    more = f" (and {len(found) - 1} more)" if len(found) > 1 else ""
    blamed = tuple(dict.fromkeys(node for fault in found for node in fault.blamed))
    return Fault(found[0].cause, found[0].message + more, found[0].fix, blamed)
