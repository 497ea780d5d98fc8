"""Lets the cluster's traffic through the nftables chains that a host already has.

An accept in a table of our own would not undo a drop in another, so one rule for each port goes first in each chain
that can drop. It looks the address up in a set. iptables cannot read a table that has a set, so in its tables the rule
jumps into a tree of short chains instead. Sets and chains are named by their content: a new member replaces only those
that it touches.
"""

from __future__ import annotations

import collections
import functools
import hashlib
import json
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from ipaddress import IPv4Network, collapse_addresses
from typing import Any

from .system import Change, attempt, run

RULES = "firewall"
COMMENT = "rdma-launch"
_ADDRESS_AT = {"prerouting": "saddr", "input": "saddr", "output": "daddr", "postrouting": "daddr"}
_MAY_DROP = {"drop", "reject", "jump", "goto", "vmap", "xt"}
_IPTABLES_TABLES = ("filter", "mangle", "raw", "security", "nat")
# Every packet to our ports walks the tree, so no chain is longer than this.
_LONGEST_CHAIN = 32
_OUR_NAME = re.compile(rf"{COMMENT}-[0-9a-f]{{12}}")
_RESTORED_RULE = re.compile(rf'-A (.* --comment "{COMMENT} (?:tcp|udp) [0-9-]+ [0-9./]+" .*)')
Json = dict[str, Any]
Expression = list[Json]


@dataclass(frozen=True, order=True)
class Opening:
    """Describes a port, or a range of ports, that is open to one network."""

    network: str
    protocol: str
    ports: str  # one port, or FIRST-LAST

    @classmethod
    def parse(cls, text: str) -> Opening:
        """Read an opening as `str` writes it, such as `udp 4791 10.0.0.0/24`."""
        protocol, ports, network = text.split()
        return cls(network, protocol, ports)

    def __str__(self) -> str:
        return f"{self.protocol} {self.ports} {self.network}"


@dataclass
class _Additions:
    """Holds what we add to one table: the first rules of the site's chains, and the sets and chains that they use."""

    first: dict[str, list[Expression]] = field(default_factory=dict)
    sets: dict[str, list[str]] = field(default_factory=dict)
    chains: dict[str, list[Expression]] = field(default_factory=dict)

    def __str__(self) -> str:
        rules = [(chain, rule) for chain, each in self.first.items() for rule in each]
        return "\n".join(f"{chain}: {_label(rule)}" for chain, rule in rules)


def nftables_changes(openings: Sequence[Opening]) -> Iterator[Change]:
    """Yield one change for each table that lets in other traffic of ours than these openings."""
    # Without nft, or nf_tables in the kernel, there are no rules either.
    listing = attempt(["nft", "--json", "list", "ruleset"])
    tables = collections.defaultdict(list)
    for item in [] if listing.code else json.loads(listing.stdout)["nftables"]:
        ((kind, it),) = item.items()
        if kind in ("chain", "rule", "set") and it["family"] in ("ip", "inet") and it["table"] != "firewalld":
            tables[it["family"], it["table"]].append((kind, it))
    networks = collections.defaultdict(list)
    for opening in openings:
        networks[opening.protocol, opening.ports].append(opening.network)
    by_port = {port: tuple(each) for port, each in sorted(networks.items())}
    for (family, name), items in tables.items():
        table = _Table(family, name, items)
        yield from table.changes(by_port)
        if table.is_iptables and any("xt" in part for rule in table.base_rules for part in rule["expr"]):
            yield from _restored_rule_changes(name)


class _Table:
    """Holds one table as nft lists it."""

    def __init__(self, family: str, name: str, items: list[tuple[str, Json]]) -> None:
        self._place = {"family": family, "table": name}
        self.is_iptables = family == "ip" and name in _IPTABLES_TABLES
        self._chains = {it["name"]: it for kind, it in items if kind == "chain"}
        self._sets = {it["name"]: it for kind, it in items if kind == "set"}
        self._rules: dict[str, list[Json]] = {name: [] for name in self._chains}
        for rule in (it for kind, it in items if kind == "rule"):
            # nft gives as text what it cannot put in JSON.
            parts = [part for part in rule.get("expr", []) if isinstance(part, dict)]
            self._rules[rule["chain"]].append({**rule, "expr": parts})
        self._base = {
            name: chain
            for name, chain in self._chains.items()
            if chain.get("type") == "filter" and chain["hook"] in _ADDRESS_AT
        }
        self.base_rules = [rule for name in self._base for rule in self._rules[name]]

    def changes(self, by_port: dict[tuple[str, str], tuple[str, ...]]) -> Iterator[Change]:
        """Yield the table's one change, if our rules in it differ from these or stand behind one that may drop."""
        found, wanted = self._found(), self._wanted(by_port)
        shadowed = any(map(self._is_shadowed, self._base))
        if found != wanted or shadowed:
            note = "\n(after a rule that may drop)" if shadowed else "\n(edited)" if str(found) == str(wanted) else ""
            what = f"nftables {' '.join(self._place.values())}"
            yield Change(what, f"{found}{note}", str(wanted), functools.partial(self._rewrite, found, wanted))

    def _found(self) -> _Additions:
        found = _Additions()
        for rule in filter(_is_ours, self.base_rules):
            found.first.setdefault(rule["chain"], []).append(_expression(rule))
        for name in filter(_OUR_NAME.fullmatch, self._sets):
            found.sets[name] = sorted(map(_network, self._sets[name].get("elem", [])))
        for name in filter(_OUR_NAME.fullmatch, self._chains):
            found.chains[name] = list(map(_expression, self._rules[name]))
        return found

    def _wanted(self, by_port: dict[tuple[str, str], tuple[str, ...]]) -> _Additions:
        wanted = _Additions()
        for name, chain in self._base.items():
            if chain.get("policy") != "drop" and not any(map(_may_drop, self._rules[name])):
                continue
            address = _ADDRESS_AT[chain["hook"]]
            for (protocol, ports), networks in by_port.items():
                if self.is_iptables:
                    root, chains = address_tree(networks, address)
                    wanted.chains.update(chains)
                    look_up: Expression = [{"jump": {"target": root}}]
                else:
                    elements = sorted(map(str, _collapsed(networks)))
                    wanted.sets[_name(elements)] = elements
                    look_up = [_match("ip", address, f"@{_name(elements)}"), {"accept": None}]
                first, _, last = ports.partition("-")
                port = int(first) if last in ("", first) else {"range": [int(first), int(last)]}
                wanted.first.setdefault(name, []).append([_match(protocol, "dport", port), *look_up])
        return wanted

    def _is_shadowed(self, chain: str) -> bool:
        rules = self._rules[chain]
        last = max((index for index, rule in enumerate(rules) if _is_ours(rule)), default=0)
        return any(map(_may_drop, rules[:last]))

    def _rewrite(self, found: _Additions, wanted: _Additions) -> None:
        """Replace what we added in one transaction, so that there is no moment without the rules."""
        steps: list[Json] = []

        def step(verb: str, kind: str, **keys: object) -> None:
            steps.append({verb: {kind: {**self._place, **keys}}})

        for rule in filter(_is_ours, self.base_rules):
            step("delete", "rule", chain=rule["chain"], handle=rule["handle"])
        for name, elements in wanted.sets.items():
            if found.sets.get(name) != elements:
                if name in found.sets:
                    step("flush", "set", name=name)
                step("add", "set", name=name, type="ipv4_addr", flags=["interval"], elem=list(map(_prefix, elements)))
        # A chain comes after those that it jumps to.
        for name, rules in wanted.chains.items():
            if found.chains.get(name) != rules:
                step("flush" if name in found.chains else "add", "chain", name=name)
                for expression in rules:
                    step("add", "rule", chain=name, expr=expression)
        for name, rules in wanted.first.items():
            for expression in reversed(rules):
                step("insert", "rule", chain=name, expr=expression, comment=f"{COMMENT} {_label(expression)}")
        for verb in ("flush", "delete"):
            for name in found.chains.keys() - wanted.chains.keys():
                step(verb, "chain", name=name)
        for name in found.sets.keys() - wanted.sets.keys():
            step("delete", "set", name=name)
        run("nft", "--json", "--file", "-", stdin=json.dumps({"nftables": steps}))


@functools.cache
def address_tree(networks: tuple[str, ...], address: str) -> tuple[str, dict[str, list[Expression]]]:
    """Build chains that accept these networks as `saddr` or `daddr`. Return the first one's name, and all of them."""
    chains: dict[str, list[Expression]] = {}

    def rule(network: IPv4Network, verdict: Json) -> Expression:
        return [_match("ip", address, _prefix(str(network))), verdict]

    def chain(inside: list[IPv4Network]) -> str:
        branches = [[it] for it in inside]
        if len(inside) > _LONGEST_CHAIN:
            # Up to 16 branches, but no more than it takes to fill the chains below.
            length = min(32, _around(inside).prefixlen + min(4, (2 * len(inside) // _LONGEST_CHAIN).bit_length()))
            grouped = collections.defaultdict(list)
            for it in inside:
                grouped[int(it.network_address) >> (32 - length)].append(it)
            branches = list(grouped.values())
        rules = [
            rule(_around(it), {"jump": {"target": chain(it)}}) if len(it) > 1 else rule(it[0], {"accept": None})
            for it in branches
        ]
        chains[_name(rules)] = rules
        return _name(rules)

    return chain(_collapsed(networks)), chains


@functools.cache
def _collapsed(networks: Iterable[str]) -> list[IPv4Network]:
    return sorted(collapse_addresses(map(IPv4Network, networks)))


def _around(ordered: list[IPv4Network]) -> IPv4Network:
    """Return the smallest network that holds all of these."""
    first, last = int(ordered[0].network_address), int(ordered[-1].broadcast_address)
    return IPv4Network((first, 32 - (first ^ last).bit_length()), strict=False)


def _restored_rule_changes(table: str) -> Iterator[Change]:
    """Remove accepts of release 0.1.0 that came back through iptables-restore, whose comments nft cannot read."""
    for line in attempt(["iptables-nft-save", "-t", table]).stdout.splitlines():
        if match := _RESTORED_RULE.fullmatch(line):
            delete = functools.partial(run, "iptables-nft", "-t", table, "-D", *shlex.split(match[1]))
            yield Change(f"iptables {table}", line, "", delete)


def _is_ours(rule: Json) -> bool:
    """Say whether we added this rule. One that iptables has saved and restored is known by where it jumps."""
    targets = [part["jump"]["target"] for part in rule["expr"] if "jump" in part]
    return str(rule.get("comment", "")).startswith(f"{COMMENT} ") or any(map(_OUR_NAME.fullmatch, targets))


def _may_drop(rule: Json) -> bool:
    return not _is_ours(rule) and any(_MAY_DROP & set(part) for part in rule["expr"])


def _expression(rule: Json) -> Expression:
    return [part for part in rule["expr"] if "counter" not in part]


def _label(expression: Expression) -> str:
    """Say in a few words what a rule matches and where it looks the address up, such as `udp 4791 @NAME`."""
    words = []
    for part in expression:
        if "jump" in part:
            words.append(part["jump"]["target"])
        elif "match" in part:
            payload, value = part["match"]["left"].get("payload", {}), part["match"]["right"]
            if payload.get("field") == "dport":
                ports = value.get("range", []) if isinstance(value, dict) else [value]
                words += [payload["protocol"], "-".join(map(str, ports))]
            elif payload:
                words.append(_network(value).removesuffix("/32"))
    return " ".join(words)


def _name(content: object) -> str:
    return f"{COMMENT}-{hashlib.sha256(json.dumps(content).encode()).hexdigest()[:12]}"


def _prefix(network: str) -> object:
    """Write a network as nft lists it."""
    address, _, length = network.partition("/")
    return address if length == "32" else {"prefix": {"addr": address, "len": int(length)}}


def _network(value: Any) -> str:
    prefix = value.get("prefix") if isinstance(value, dict) else None
    return f"{prefix['addr']}/{prefix['len']}" if prefix else f"{value}/32"


def _match(protocol: str, name: str, value: object) -> Json:
    return {"match": {"op": "==", "left": {"payload": {"protocol": protocol, "field": name}}, "right": value}}
