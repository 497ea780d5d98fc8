"""Lets the cluster's traffic through the nftables chains that a host already has.

An accept in a table of our own would not undo a drop in another, so the rules go first in each chain that can drop.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from .system import Change, attempt, run

RULES = "firewall"
COMMENT = "rdma-launch"
_ADDRESS_AT = {"prerouting": "saddr", "input": "saddr", "output": "daddr", "postrouting": "daddr"}
_MAY_DROP = {"drop", "reject", "jump", "goto", "vmap", "xt"}


@dataclass(frozen=True, order=True)
class Opening:
    network: str
    protocol: str
    ports: str  # one port, or FIRST-LAST

    @classmethod
    def parse(cls, text: str) -> Opening:
        protocol, ports, network = text.split()
        return cls(network, protocol, ports)

    def __str__(self) -> str:
        return f"{self.protocol} {self.ports} {self.network}"


def nftables_changes(openings: Sequence[Opening], others_tables: Sequence[str] = ()) -> Iterator[Change]:
    # Without nft, or nf_tables in the kernel, there are no rules either.
    listing = attempt(["nft", "--json", "list", "ruleset"])
    items = [] if listing.code else json.loads(listing.stdout)["nftables"]
    for chain in (item["chain"] for item in items if "chain" in item):
        place = (chain["family"], chain["table"], chain["name"])
        filters = chain.get("type") == "filter" and chain["family"] in ("ip", "inet") and chain["hook"] in _ADDRESS_AT
        if not filters or chain["table"] == "firewalld" or " ".join(place[:2]) in others_tables:
            continue
        rules = [it["rule"] for it in items if "rule" in it and _place(it["rule"]) == place]
        ours = [rule for rule in rules if _is_ours(rule)]
        can_drop = chain.get("policy") == "drop" or any(map(_may_drop, rules))
        wanted = list(openings) if can_drop else []
        found = [rule["comment"].removeprefix(f"{COMMENT} ") for rule in ours]
        last = max((index for index, rule in enumerate(rules) if _is_ours(rule)), default=0)
        shadowed = any(map(_may_drop, rules[:last]))
        if found != list(map(str, wanted)) or shadowed:
            before = ", ".join(found) + (" (after a rule that may drop)" if shadowed else "")
            rewrite = partial(_rewrite, chain, [rule["handle"] for rule in ours], wanted)
            yield Change(
                f"nftables {' '.join(place)}", before or "closed", ", ".join(map(str, wanted)) or "closed", rewrite
            )


def _place(rule: dict[str, Any]) -> tuple[str, str, str]:
    return rule["family"], rule["table"], rule["chain"]


def _is_ours(rule: dict[str, Any]) -> bool:
    return str(rule.get("comment", "")).startswith(f"{COMMENT} ")


def _may_drop(rule: dict[str, Any]) -> bool:
    return any(_MAY_DROP & set(part) for part in rule.get("expr", []) if isinstance(part, dict))


def _rewrite(chain: dict[str, Any], handles: list[int], openings: list[Opening]) -> None:
    """One transaction, so there is no moment without the rules. No sets, which iptables could not read."""
    place = {"family": chain["family"], "table": chain["table"], "chain": chain["name"]}
    steps: list[dict[str, Any]] = [{"delete": {"rule": {**place, "handle": handle}}} for handle in handles]
    for opening in reversed(openings):
        address, _, length = opening.network.partition("/")
        ports = [int(port) for port in opening.ports.split("-")]
        expression = [
            _match("ip", _ADDRESS_AT[chain["hook"]], {"prefix": {"addr": address, "len": int(length)}}),
            _match(opening.protocol, "dport", {"range": ports} if len(ports) > 1 else ports[0]),
            {"accept": None},
        ]
        steps.append({"insert": {"rule": {**place, "expr": expression, "comment": f"{COMMENT} {opening}"}}})
    run("nft", "--json", "--file", "-", stdin=json.dumps({"nftables": steps}))


def _match(protocol: str, field: str, value: object) -> dict[str, Any]:
    return {"match": {"op": "==", "left": {"payload": {"protocol": protocol, "field": field}}, "right": value}}
