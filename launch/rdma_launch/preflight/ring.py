"""Which rails exchange with which, and what their reports say about who is at fault."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from rdma_launch.causes import FABRIC_LOSS_OR_ROUTING, WRONG_GID_INDEX
from rdma_launch.findings import Finding
from rdma_launch.protocol import LinkReport

# By node, rail and side.
Reports = Mapping[str, Mapping[str, Mapping[str, LinkReport]]]
_Part = TypeVar("_Part")

_FIXES = {
    "roce": "Allow UDP 4791 in host firewalls and switch ACLs, and check the rail's address, VLAN and route.",
    "infiniband": "Check the cable, the switch port, and the partition keys.",
}
_MTU_FIX = "Give the hosts and every switch port on the path the same MTU."
_GID_FIX = "Remove that setting, so that each port uses its routable RoCE v2 GID."


@dataclass(frozen=True)
class LinkEnd:
    node: str
    rail: str
    side: str

    def of(self, by_node: Mapping[str, Mapping[str, Mapping[str, _Part]]]) -> _Part:
        return by_node[self.node][self.rail][self.side]


Link = tuple[LinkEnd, LinkEnd]


def links_of(rails: Mapping[str, Sequence[str]]) -> list[Link]:
    """Each node with the next, the last with the first. Rails pair by name, and those left over in order."""
    nodes = list(rails)
    links = []
    for one, other in zip(nodes, [*nodes[1:], nodes[0]]):
        same = [rail for rail in rails[one] if rail in rails[other]]
        ours, theirs = ([*same, *(rail for rail in rails[node] if rail not in same)] for node in (one, other))
        links += [(LinkEnd(one, a, "next"), LinkEnd(other, b, "previous")) for a, b in zip(ours, theirs)]
    return links


def judge(links: Sequence[Link], reports: Reports, fabric: str) -> list[Finding]:
    def works(link: Link) -> bool:
        return all(not end.of(reports)["error"] and end.of(reports)["received"] == "all" for end in link)

    failed = [link for link in links if not works(link)]
    sound = {(end.node, end.rail) for link in links if works(link) for end in link}
    failures = collections.Counter((end.node, end.rail) for link in failed for end in link)
    # A flawed GID is harmless on one Ethernet segment, as any link shows that works with one.
    flawed_gids_work = any(_flawed_end(link, reports) for link in links if works(link))
    faults = []
    for link in failed:
        flawed = _flawed_end(link, reports)
        if flawed and not flawed_gids_work and _is_unreachable(link, reports):
            message = f"{_name(flawed)}: {flawed.of(reports)['gid_flaw']}, and RDMA fails with it"
            faults.append(Finding(message, _GID_FIX, id=WRONG_GID_INDEX))
            continue
        # A port that reaches neither neighbour, while this neighbour reaches its other one.
        alone = [a for a, b in _both_ways(link) if failures[a.node, a.rail] > 1 and (b.node, b.rail) in sound]
        fix = _FIXES[fabric]
        if flawed:
            fix += f" Also, {flawed.of(reports)['gid_flaw']}."
        faults.append(_explain(link, reports, fix, alone[0] if alone else None, bool(sound)))
    by_blame = {fault.blamed or fault.message: fault for fault in reversed(faults)}
    return list(reversed(by_blame.values()))


def _flawed_end(link: Link, reports: Reports) -> LinkEnd | None:
    return next((end for end in link if end.of(reports).get("gid_flaw")), None)


def _is_unreachable(link: Link, reports: Reports) -> bool:
    """Whether an end receives nothing at all, with no firewall to explain it."""
    received = [end.of(reports)["received"] for end in link]
    return "nothing" in received and not any(end.of(reports)["held_back"] for end in link)


def _explain(link: Link, reports: Reports, fix: str, alone: LinkEnd | None, some_work: bool) -> Finding:
    one, other = sorted(link, key=lambda end: end.node)
    if any(end.of(reports)["received"] == "small" for end in link) and all(
        end.of(reports)["received"] != "nothing" for end in link
    ):
        message = f"small RDMA packets pass between {_name(one)} and {_name(other)}, but full-sized ones do not"
        return Finding(message, _MTU_FIX, blamed=(alone.node,) if alone else (), id=FABRIC_LOSS_OR_ROUTING)
    for end in link:
        if end.of(reports)["held_back"]:
            return Finding(
                f"{_name(end)}: its firewall drops outgoing UDP 4791",
                fix,
                blamed=(end.node,),
                id=FABRIC_LOSS_OR_ROUTING,
            )
    if alone:
        message = f"{_name(alone)}: RDMA fails with both of its neighbours, who reach their others"
        return Finding(message, fix, blamed=(alone.node,), id=FABRIC_LOSS_OR_ROUTING)
    for deaf, hearing in _both_ways(link):
        if deaf.of(reports)["received"] == "nothing" and hearing.of(reports)["received"] != "nothing":
            message = f"{_name(deaf)}: receives no RDMA from {hearing.node}, though its own arrives there"
            return Finding(message, fix, blamed=(deaf.node,), id=FABRIC_LOSS_OR_ROUTING)
    error = one.of(reports)["error"] or other.of(reports)["error"] or "the data did not arrive"
    doubt = "either may be at fault" if some_work else "no link works"
    suspects = (one.node, other.node) if some_work else ()
    return Finding(
        f"no RDMA between {_name(one)} and {_name(other)} ({error}); {doubt}",
        fix,
        blamed=suspects,
        id=FABRIC_LOSS_OR_ROUTING,
    )


def _both_ways(link: Link) -> Iterator[Link]:
    yield link
    yield link[1], link[0]


def _name(end: LinkEnd) -> str:
    return f"{end.node} {end.rail}"
