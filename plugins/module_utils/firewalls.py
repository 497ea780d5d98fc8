"""Openings in firewalld and ufw. Rules are only ever added to let traffic in, and only our own are removed."""

from __future__ import annotations

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from ipaddress import IPv4Network, collapse_addresses
from pathlib import Path

from .rdma_launch.errors import LaunchError
from .rdma_launch.host.nftables import COMMENT, Opening
from .rdma_launch.host.system import Change, attempt, run
from .rdma_launch.util.files import read

# Both tools take rules one at a time, each more slowly than the last.
MOST_RULES = 100
_IPSET = COMMENT
# Ahead of a zone's own rules, and a mark of ours.
_PRIORITY = 'priority="-4791"'
_FIREWALLD = Path("/etc/firewalld")
_RUNTIME, _PERMANENT, _OFFLINE = ("firewall-cmd",), ("firewall-cmd", "--permanent"), ("firewall-offline-cmd",)
_UFW_RULE = re.compile(rf"ufw allow (out )?(?:from (\S+) to any|to (\S+)) port (\S+) proto (\w+) comment '{COMMENT}'")
_LINES_SHOWN = 50
_SLOW_S = 1800
_OR_WIDEN = "Or name networks that hold the members in `rdma_networks`."


def openings_of(networks: Iterable[str], ports: Iterable[str]) -> list[Opening]:
    """Open each port, such as `udp/4791`, to the fewest networks that cover exactly these."""
    fewest = [str(it) for it in collapse_addresses(map(IPv4Network, networks))]
    return [Opening(network, *port.split("/")) for port in ports for network in fewest]


def excerpt(lines: Iterable[str]) -> str:
    """Shorten a list for the diff, which a thousand members would flood."""
    ordered = sorted(lines)
    more = len(ordered) - _LINES_SHOWN
    return "\n".join([*ordered[:_LINES_SHOWN], *([f"and {more} more"] if more > 0 else [])])


def firewalld_changes(networks: Sequence[str], ports: Sequence[str], others: Sequence[Opening]) -> Iterator[Change]:
    """Open the ports to the networks, by rich rules in the zones there are, with single addresses in an ipset.

    A zone of our own for these sources would take SSH away from them. Each change is read only after the one before it
    was applied.
    """
    if attempt(["systemctl", "is-active", "--quiet", "firewalld"]).code:
        files = [*_FIREWALLD.glob("zones/*.xml"), *_FIREWALLD.glob(f"ipsets/{_IPSET}.xml")]
        if not ports and any(it.stem == _IPSET or _PRIORITY in (read(it) or "") for it in files):
            yield from _scope_changes(_OFFLINE, set(), set(), set())
        return
    addresses = {it.removesuffix("/32") for it in networks if it.endswith("/32") and ports}
    wider = openings_of((it for it in networks if not it.endswith("/32")), ports)
    by_ipset = {_rich_rule(f'ipset="{_IPSET}"', *port.split("/")) for port in ports if addresses}
    by_ipset |= _rich_rules([*wider, *others])
    one_by_one = _rich_rules([*openings_of(networks, ports), *others])
    active = re.findall(r"^(\S+)", run(*_RUNTIME, "--get-active-zones"), re.MULTILINE)
    zones = {*active, run(*_RUNTIME, "--get-default-zone").strip()}
    if addresses and not _has_ipset(_PERMANENT):
        create = partial(run, *_PERMANENT, f"--new-ipset={_IPSET}", "--type=hash:ip")
        yield Change("firewalld's ipsets", "", _IPSET, create)
    # Only a reload makes a new ipset known. Until one comes, a small cluster does without.
    loaded = _has_ipset(_RUNTIME)
    if addresses and not loaded and len(one_by_one) > MOST_RULES:
        yield _reload()
        loaded = True
    yield from _scope_changes(_PERMANENT, zones, by_ipset, addresses)
    yield from _scope_changes(_RUNTIME, zones, *((by_ipset, addresses) if loaded else (one_by_one, set())))


def _rich_rule(source: str, protocol: str, ports: str) -> str:
    return f'rule {_PRIORITY} family="ipv4" source {source} port port="{ports}" protocol="{protocol}" accept'


def _rich_rules(openings: Iterable[Opening]) -> set[str]:
    return {_rich_rule(f'address="{it.network}"', it.protocol, it.ports) for it in openings}


def _has_ipset(scope: Sequence[str]) -> bool:
    return _IPSET in run(*scope, "--get-ipsets").split()


def _scope_changes(scope: Sequence[str], zones: set[str], rules: set[str], addresses: set[str]) -> Iterator[Change]:
    """Add before removing, so that a member is never between an old rule and a new one."""
    what = " ".join(["firewalld", *scope[1:]])
    entries = attempt([*scope, f"--ipset={_IPSET}", "--get-entries"])
    held = set() if entries.code else set(entries.stdout.split())
    if new := addresses - held:
        add = partial(_edit_ipset, scope, "add", new, in_use=bool(held & addresses))
        yield Change(f"{what} ipset", "", excerpt(new), add)
    for zone, lines in sections(run(*scope, "--list-all-zones")).items():
        found, wanted = {it for it in lines if _PRIORITY in it}, rules if zone in zones else set()
        edit = partial(run, *scope, f"--zone={zone}", timeout_s=_SLOW_S)
        if new := wanted - found:
            yield Change(f"{what} {zone}", "", excerpt(new), partial(edit, *(f"--add-rich-rule={it}" for it in new)))
        if old := found - wanted:
            yield Change(f"{what} {zone}", excerpt(old), "", partial(edit, *(f"--remove-rich-rule={it}" for it in old)))
    if scope != _RUNTIME and not addresses and not entries.code:
        yield Change("firewalld's ipsets", _IPSET, "", partial(_delete_ipset, scope))
    elif old := held - addresses:
        remove = partial(_edit_ipset, scope, "remove", old, in_use=bool(held & addresses))
        yield Change(f"{what} ipset", excerpt(old), "", remove)


def _edit_ipset(scope: Sequence[str], verb: str, addresses: set[str], in_use: bool) -> None:
    edit = partial(run, *scope, f"--ipset={_IPSET}", timeout_s=_SLOW_S, shown_as=f"firewall-cmd --{verb}-entry …")
    # A file is far quicker, but firewalld then empties the running set before it fills it again.
    if scope == _RUNTIME and in_use:
        edit(*(f"--{verb}-entry={it}" for it in sorted(addresses)))
        return
    with tempfile.NamedTemporaryFile("w") as file:
        print(*sorted(addresses), sep="\n", file=file, flush=True)
        edit(f"--{verb}-entries-from-file={file.name}")


def _delete_ipset(scope: Sequence[str]) -> None:
    run(*scope, f"--delete-ipset={_IPSET}")
    (_FIREWALLD / f"ipsets/{_IPSET}.xml.old").unlink(missing_ok=True)


def _reload() -> Change:
    """Refuse a reload that would drop what the site set for this boot only, or start what it has only prepared."""
    running, stored = _sites_settings(_RUNTIME), _sites_settings(_PERMANENT)
    if differing := sorted(name for name in {*running, *stored} if running.get(name) != stored.get(name)):
        raise LaunchError.of(
            "this many addresses need an ipset, and so one reload of firewalld, "
            f"but its running and permanent settings differ in {', '.join(differing)}",
            f"Make permanent what must stay, run `firewall-cmd --reload`, and run this again. {_OR_WIDEN}",
        )
    return Change("firewalld", "running", "reloaded", partial(run, *_RUNTIME, "--reload"))


def _sites_settings(scope: Sequence[str]) -> dict[str, list[list[str]]]:
    def ask(*words: str) -> str:
        return attempt([*scope, *words]).stdout

    parts = {**sections(ask("--list-all-zones")), **sections(ask("--list-all-policies"))}
    parts["direct rules"] = [
        line
        for kind in ("chains", "rules", "passthroughs")
        for line in ask("--direct", f"--get-all-{kind}").split("\n")
    ]
    for name in set(ask("--get-ipsets").split()) - {_IPSET}:
        parts[f"ipset {name}"] = ask(f"--ipset={name}", "--get-entries").splitlines()
    # A reload keeps each interface in its zone.
    return {
        name: sorted(sorted(it.split()) for it in lines if it and _PRIORITY not in it and "interfaces:" not in it)
        for name, lines in parts.items()
    }


def sections(listing: str) -> dict[str, list[str]]:
    """Split firewalld's list of zones or policies into the lines of each."""
    found = re.findall(r"^(\S+).*\n((?:[ \t].*\n?)*)", listing, re.MULTILINE)
    return {name: [line.strip() for line in body.splitlines() if line.strip()] for name, body in found}


def ufw_runs() -> bool:
    return "Status: active" in attempt(["ufw", "status"]).stdout


def ufws_share(openings: Sequence[Opening]) -> Sequence[Opening]:
    """Choose the openings that ufw itself gets: all of them if they are few, and otherwise none.

    Our rules in nftables, ahead of ufw's chains, hold any number. ufw's own also outlast a ufw that empties its table.
    """
    if len(openings) <= MOST_RULES:
        return openings
    if re.search(r"^MANAGE_BUILTINS=\W?yes", read(Path("/etc/default/ufw")) or "", re.MULTILINE):
        why, fix = "its next reload would remove any other", "Set MANAGE_BUILTINS=no in /etc/default/ufw."
    elif attempt(["nft", "list", "chain", "ip", "filter", "ufw-user-input"]).code:
        why, fix = "nft does not see its chains", "Install nftables, and let ufw use iptables-nft."
    else:
        return []
    raise LaunchError.of(f"{len(openings)} rules are too many for ufw, and {why}", f"{fix} {_OR_WIDEN}")


def ufw_changes(openings: Sequence[Opening]) -> Iterator[Change]:
    """Make these openings the first of ufw's rules, and remove our others."""
    rules = [line for line in attempt(["ufw", "show", "added"]).stdout.splitlines() if line.startswith("ufw ")]
    blocks = [index for index, rule in enumerate(rules) if rule.split()[1] in ("deny", "reject")]
    outgoing = bool(openings) and (
        "allow (outgoing)" not in run("ufw", "status", "verbose") or any(" out " in rules[it] for it in blocks)
    )
    wanted = [(out, opening) for out in ([False, True] if outgoing else [False]) for opening in openings]
    found = {}
    for index, rule in enumerate(rules):
        if match := _UFW_RULE.fullmatch(rule):
            network = match[2] or match[3]
            opening = Opening(network if "/" in network else f"{network}/32", match[5], match[4].replace(":", "-"))
            found[bool(match[1]), opening] = index > min(blocks, default=len(rules))

    def deletion(words: str) -> Change:
        return Change("ufw", words, "", partial(run, "ufw", "delete", *words.split()))

    for key in wanted:
        words = _ufw_words(*key)
        same_as_the_sites = key not in found and any(it.partition(" comment")[0] == f"ufw {words}" for it in rules)
        if found.get(key):
            yield deletion(words)
        if found.get(key, True) and not same_as_the_sites:
            yield Change("ufw", "", words, partial(run, "ufw", "prepend", *words.split(), "comment", COMMENT))
    yield from (deletion(_ufw_words(*key)) for key in found if key not in wanted)


def _ufw_words(out: bool, opening: Opening) -> str:
    network = opening.network.removesuffix("/32")
    ends = f"out to {network}" if out else f"from {network} to any"
    return f"allow {ends} port {opening.ports.replace('-', ':')} proto {opening.protocol}"
