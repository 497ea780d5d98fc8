"""Which rails exchange with which, and what their reports say about who is at fault."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import permutations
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
    """Names one end of a link: its node, its rail, and the neighbour that it faces."""

    node: str
    rail: str
    side: str

    def of(self, by_node: Mapping[str, Mapping[str, Mapping[str, _Part]]]) -> _Part:
        """Return this end's entry in a mapping by node, rail and side."""
        return by_node[self.node][self.rail][self.side]

    def __str__(self) -> str:
        return f"{self.node} {self.rail}"


Link = tuple[LinkEnd, LinkEnd]


def links_of(rails: Mapping[str, Sequence[str]]) -> list[Link]:
    """Link each node with the next, and the last with the first. Rails pair by name, and those left over in order."""
    nodes = list(rails)
    links = []
    for one, other in zip(nodes, [*nodes[1:], nodes[0]]):
        same = [rail for rail in rails[one] if rail in rails[other]]
        ours, theirs = ([*same, *(rail for rail in rails[node] if rail not in same)] for node in (one, other))
        links += [(LinkEnd(one, a, "next"), LinkEnd(other, b, "previous")) for a, b in zip(ours, theirs)]
    return links


def judge(links: Sequence[Link], reports: Reports, fabric: str) -> list[Finding]:
    """Return the faults that the ends' reports show, with one for each set of nodes to blame."""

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
            message = f"{flawed}: {flawed.of(reports)['gid_flaw']}, and RDMA fails with it"
            faults.append(Finding(message, _GID_FIX, id=WRONG_GID_INDEX))
            continue
        # A port that reaches neither neighbour, while this neighbour reaches its other one.
        alone = [a for a, b in permutations(link) if failures[a.node, a.rail] > 1 and (b.node, b.rail) in sound]
        fix = _FIXES[fabric]
        if flawed:
            fix += f" Also, {flawed.of(reports)['gid_flaw']}."
        faults.append(_explain(link, reports, fix, alone[0] if alone else None, bool(sound)))
    by_blame = {fault.blamed or fault.message: fault for fault in reversed(faults)}
    return list(reversed(by_blame.values()))


def _flawed_end(link: Link, reports: Reports) -> LinkEnd | None:
    return next((end for end in link if end.of(reports).get("gid_flaw")), None)


def _is_unreachable(link: Link, reports: Reports) -> bool:
    """Say whether an end receives nothing at all, with no firewall to explain it."""
    received = [end.of(reports)["received"] for end in link]
    return "nothing" in received and not any(end.of(reports)["held_back"] for end in link)


def _explain(link: Link, reports: Reports, fix: str, alone: LinkEnd | None, some_work: bool) -> Finding:
    fault = partial(Finding, fix=fix, id=FABRIC_LOSS_OR_ROUTING)
    one, other = sorted(link, key=lambda end: end.node)
    received = {end: end.of(reports)["received"] for end in link}
    if "small" in received.values() and "nothing" not in received.values():
        message = f"small RDMA packets pass between {one} and {other}, but full-sized ones do not"
        return fault(message, fix=_MTU_FIX, blamed=(alone.node,) if alone else ())
    for end in link:
        if end.of(reports)["held_back"]:
            return fault(f"{end}: its firewall drops outgoing UDP 4791", blamed=(end.node,))
    if alone:
        return fault(f"{alone}: RDMA fails with both of its neighbours, who reach their others", blamed=(alone.node,))
    for end, peer in permutations(link):
        if received[end] == "nothing" and received[peer] != "nothing":
            return fault(f"{end}: receives no RDMA from {peer.node}, though its own arrives there", blamed=(end.node,))
    error = one.of(reports)["error"] or other.of(reports)["error"] or "the data did not arrive"
    doubt = "either may be at fault" if some_work else "no link works"
    suspects = (one.node, other.node) if some_work else ()
    return fault(f"no RDMA between {one} and {other} ({error}); {doubt}", blamed=suspects)
