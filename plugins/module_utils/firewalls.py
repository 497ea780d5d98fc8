"""Openings in firewalld and ufw. Rules are only ever added to let traffic in, and only our own are removed."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from functools import partial

from .rdma_launch.host.nftables import COMMENT, Opening
from .rdma_launch.host.system import Change, attempt, run

# Ahead of a zone's own rules, and a mark of ours.
_PRIORITY = 'priority="-4791"'
_UFW_RULE = re.compile(rf"ufw allow (out )?(?:from (\S+) to any|to (\S+)) port (\S+) proto (\w+) comment '{COMMENT}'")


def firewalld_runs() -> bool:
    return not attempt(["systemctl", "is-active", "--quiet", "firewalld"]).code


def ufw_runs() -> bool:
    return "Status: active" in attempt(["ufw", "status"]).stdout


def firewalld_changes(openings: Sequence[Opening]) -> Iterator[Change]:
    """Rich rules in the zones there are: a zone of our own for these sources would take SSH away from them."""
    wanted = {
        f'rule {_PRIORITY} family="ipv4" source address="{it.network}" '
        f'port port="{it.ports}" protocol="{it.protocol}" accept'
        for it in openings
    }
    active = re.findall(r"^(\S+)", run("firewall-cmd", "--get-active-zones"), re.MULTILINE)
    for zone in sorted({*active, run("firewall-cmd", "--get-default-zone").strip()}):
        # Both by hand: a reload would drop the rules that others set for this boot only.
        for scope in ([], ["--permanent"]):
            command = ["firewall-cmd", *scope, f"--zone={zone}"]
            found = {rule for rule in run(*command, "--list-rich-rules").splitlines() if _PRIORITY in rule}
            for verb, rules in [("add", sorted(wanted - found)), ("remove", sorted(found - wanted))]:
                if rules:
                    sides = ("", "\n".join(rules)) if verb == "add" else ("\n".join(rules), "")
                    apply = partial(run, *command, *(f"--{verb}-rich-rule={rule}" for rule in rules))
                    yield Change(" ".join(["firewalld", *scope, zone]), *sides, apply)


def ufw_changes(openings: Sequence[Opening]) -> Iterator[Change]:
    rules = [line for line in run("ufw", "show", "added").splitlines() if line.startswith("ufw ")]
    blocks = [index for index, rule in enumerate(rules) if rule.split()[1] in ("deny", "reject")]
    outgoing = "allow (outgoing)" not in run("ufw", "status", "verbose") or any(" out " in rules[it] for it in blocks)
    wanted = [(out, opening) for out in ([False, True] if outgoing else [False]) for opening in openings]
    found = {}
    for index, rule in enumerate(rules):
        if match := _UFW_RULE.fullmatch(rule):
            network = match[2] or match[3]
            opening = Opening(network if "/" in network else f"{network}/32", match[5], match[4].replace(":", "-"))
            found[bool(match[1]), opening] = index > min(blocks, default=len(rules))
    for key, shadowed in found.items():
        if shadowed or key not in wanted:
            yield Change("ufw", _ufw_words(*key), "", partial(run, "ufw", "delete", *_ufw_words(*key).split()))
    for key in wanted:
        same_as_the_sites = (
            any(rule.partition(" comment")[0] == _as_listed(*key) for rule in rules) and key not in found
        )
        if found.get(key, True) and not same_as_the_sites:
            add = partial(run, "ufw", "prepend", *_ufw_words(*key).split(), "comment", COMMENT)
            yield Change("ufw", "", _ufw_words(*key), add)


def _ufw_words(out: bool, opening: Opening) -> str:
    network = opening.network.removesuffix("/32")
    ends = f"out to {network}" if out else f"from {network} to any"
    return f"allow {ends} port {opening.ports.replace('-', ':')} proto {opening.protocol}"


def _as_listed(out: bool, opening: Opening) -> str:
    return f"ufw {_ufw_words(out, opening)}"
