"""From the rails' finished searches to findings: the node, port or link at fault, or that the evidence cannot tell."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rdma_launch.errors import name_some
from rdma_launch.fabric_test.result import FIXES, HIGH_LATENCY, SLOW, SYMPTOMS, Finding, Link
from rdma_launch.fabric_test.search import ENOUGH_FAILURES, Pair, Search

_NODE, _LINK, _MANY_LINKS, _UNDECIDED, _ONCE = "node", "link", "many links", "undecided", "once"
_MOST_LINKS_NAMED = 8


@dataclass
class _Case:
    kind: str
    nodes: tuple[str, ...]
    failures: list[Link]
    certain: bool = True


def link_findings(searches: Sequence[Search], threshold_is_default: bool) -> list[Finding]:
    """A fault that shows on several rails is one finding."""
    merged: dict[tuple[str, tuple[str, ...], str, bool], list[Link]] = {}
    for search in searches:
        for case in _cases(search):
            problem = collections.Counter(link.problem or "" for link in case.failures).most_common(1)[0][0]
            typical = [link for link in case.failures if link.problem == problem]
            merged.setdefault((case.kind, case.nodes, problem, case.certain), []).extend(typical)
    findings = [
        _finding(_Case(kind, nodes, links, sure), problem) for (kind, nodes, problem, sure), links in merged.items()
    ]
    return [*findings, *_of_whole_rails(searches, threshold_is_default)]


def _cases(search: Search) -> Iterator[_Case]:
    def failures(pairs: Sequence[Pair]) -> list[Link]:
        return [link for one, other in pairs for test in search.tests[one][other] for link in test if link.problem]

    good = search.good_nodes()
    undecided = []
    for node in (node for node in search.nodes if node not in good):
        witnesses = [(node, other) for other in search.tests[node] if other in good]
        if len(witnesses) > 1:
            yield _Case(_NODE, (node,), failures(witnesses))
        else:
            undecided.append(node)
    if links := failures([(node, other) for node in undecided for other in search.tests[node]]):
        yield _Case(_UNDECIDED, tuple(undecided), links, certain=False)

    failing = search.failing_links(good)
    for node in _ends_of_many(failing):
        yield _Case(_NODE, (node,), failures([pair for pair in failing if node in pair]))
        failing = [pair for pair in failing if node not in pair]
    if len(failing) > _MOST_LINKS_NAMED:
        yield _Case(_MANY_LINKS, _ends(search, failing), failures(failing), certain=False)
    else:
        for one, other in failing:
            ends = _ends(search, [(one, other)])
            yield _Case(_LINK, ends, failures([(one, other)]), certain=len(search.tests[one][other]) > 1)
    if mended := [pair for pair in search.pairs() if search.passed(*pair) and failures([pair])]:
        yield _Case(_ONCE, _ends(search, mended), failures(mended), certain=False)


def _ends(search: Search, pairs: Sequence[Pair]) -> tuple[str, ...]:
    ends = {node for pair in pairs for node in pair}
    return tuple(node for node in search.nodes if node in ends)


def _ends_of_many(failing: Sequence[Pair]) -> list[str]:
    """Nodes that fail with many others, which fail with few: as when one member of a bond is bad."""
    partners = collections.defaultdict(list)
    for one, other in failing:
        partners[one].append(other)
        partners[other].append(one)
    return [
        node
        for node, others in partners.items()
        if len(others) >= ENOUGH_FAILURES and all(2 * len(partners[it]) < len(others) for it in others)
    ]


def _finding(case: _Case, problem: str) -> Finding:
    first, nodes = case.nodes[0], list(case.nodes)
    own = (
        it.source_port if first == it.source else it.target_port
        for it in case.failures
        if first in (it.source, it.target)
    )
    port = ", ".join(dict.fromkeys(own)) or case.failures[0].source_port
    last = case.failures[-1]
    symptom, fix = SYMPTOMS[problem] + (f" ({last.detail})" if last.detail else ""), FIXES[problem]
    pairs = list(dict.fromkeys("-".join(sorted([link.source, link.target])) for link in case.failures))
    if case.kind == _NODE:
        others = [
            it for it in dict.fromkeys(n for link in case.failures for n in (link.source, link.target)) if it != first
        ]
        message = f"{first} {port} {symptom}. It fails with {name_some(others)}, which pass with other nodes."
        return Finding(problem, "error", nodes, message, fix, port, exclude=True)
    if case.kind == _LINK:
        evidence = "Each passes with other nodes" if case.certain else "It was tested only once"
        message = f"The link between {first} and {nodes[1]}, on {port}, {symptom}. {evidence}."
        fix = f"Look at the switches between them. {fix} Until then, keep a job off one of the two."
        return Finding(problem, "error" if case.certain else "warning", nodes, message, fix, port, case.certain)
    if case.kind == _MANY_LINKS:
        message = f"On {port}, each of {len(pairs)} links {symptom}: {name_some(pairs)}. Their nodes pass with others."
        return Finding(problem, "error", nodes, message, f"Look at the switches that they share. {fix}", port, False)
    if case.kind == _UNDECIDED:
        message = f"On {port}, every tested link of {name_some(nodes)} {symptom}."
        message += " The evidence cannot tell which node or link is at fault."
        more = "Test again with two nodes that are known to be good." if len(nodes) < 4 else "Suspect what they share."
        return Finding(problem, "error", nodes, message, f"{fix} {more}", port, False)
    message = f"{name_some(pairs)} failed on {port}, and then passed: at first, the link {symptom}."
    if problem in (SLOW, HIGH_LATENCY):
        return Finding("congestion", "info", nodes, message, "Pairs that run at once may share an uplink.", port, False)
    return Finding("intermittent", "warning", nodes, message, f"Run the test again. {fix}", port, False)


def _of_whole_rails(searches: Sequence[Search], threshold_is_default: bool) -> Iterator[Finding]:
    if bars := [search.bar for search in searches if search.bar.most_miss_threshold]:
        bar = min(bars, key=lambda bar: bar.usual_gbps or 0)
        message = (
            f"Most links of {len(bars)} rail(s) reach only {bar.usual_gbps:.4g} Gb/s, not {bar.limits.min_gbps:g}."
        )
        at_their_rate = bar.limits.hardware and not any(it.most_miss_rate for it in bars)
        fix = "That is all that these ports can carry." if at_their_rate else FIXES[SLOW]
        fix += " To judge by another figure, give --min-gbps, or set `min_bandwidth_gbps` in the site file."
        severity = "warning" if at_their_rate and threshold_is_default else "error"
        yield Finding("below-threshold", severity, [], message, fix)
    if shares := [search.bar.usual_share or 0 for search in searches if search.bar.most_miss_rate]:
        message = f"Most links of {len(shares)} rail(s) reach only {min(shares):.0%} of their ports' rate."
        fix = "Check the cards' PCIe generation and width, ACS, the MTU, and whether the switches' uplinks are shared."
        yield Finding("below-port-rate", "warning", [], message, fix)
