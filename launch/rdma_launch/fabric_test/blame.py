"""From the rails' finished searches to findings: the node, port or link at fault, or that the evidence cannot tell."""

import collections
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rdma_launch.errors import name_some
from rdma_launch.fabric_test.result import FIXES, HIGH_LATENCY, SLOW, SYMPTOMS, Link
from rdma_launch.fabric_test.search import ENOUGH_FAILURES, Pair, Search
from rdma_launch.findings import Finding

_NODE, _LINK, _MANY_LINKS, _UNDECIDED, _ONCE = "node", "link", "many links", "undecided", "once"
_MOST_LINKS_NAMED = 8


@dataclass
class _Case:
    kind: str
    nodes: tuple[str, ...]
    failures: list[Link]
    certain: bool = True


def link_findings(searches: Sequence[Search], threshold_is_default: bool) -> list[Finding]:
    """Return what the searches found. A fault that shows on several rails is one finding."""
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
        with_good = [(node, other) for other in search.tests[node] if other in good]
        if len(with_good) > 1:
            yield _Case(_NODE, (node,), failures(with_good))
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
    """Return the nodes that fail with many others, which fail with few: as when one member of a bond is bad."""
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
    first, nodes = case.nodes[0], case.nodes
    ends = [end for it in case.failures for end in ((it.source, it.source_port), (it.target, it.target_port))]
    port = ", ".join(dict.fromkeys(port for node, port in ends if node == first)) or case.failures[0].source_port
    last = case.failures[-1]
    symptom, fix = SYMPTOMS[problem] + (f" ({last.detail})" if last.detail else ""), FIXES[problem]
    pairs = list(dict.fromkeys("-".join(sorted([link.source, link.target])) for link in case.failures))
    finding = functools.partial(Finding, id=problem, nodes=nodes, port=port, certain=case.certain)
    if case.kind == _NODE:
        others = list(dict.fromkeys(node for node, _ in ends if node != first))
        message = f"{first} {port} {symptom}. It fails with {name_some(others)}, which pass with other nodes."
        return finding(message, fix, blamed=nodes)
    if case.kind == _LINK:
        evidence = "Each passes with other nodes" if case.certain else "It was tested only once"
        message = f"The link between {first} and {nodes[1]}, on {port}, {symptom}. {evidence}."
        fix = f"Look at the switches between them. {fix} Until then, keep a job off one of the two."
        return finding(message, fix, severity="error" if case.certain else "warning")
    if case.kind == _MANY_LINKS:
        message = f"On {port}, each of {len(pairs)} links {symptom}: {name_some(pairs)}. Their nodes pass with others."
        return finding(message, f"Look at the switches that they share. {fix}")
    if case.kind == _UNDECIDED:
        message = f"On {port}, every tested link of {name_some(nodes)} {symptom}."
        message += " The evidence cannot tell which node or link is at fault."
        more = "Test again with two nodes that are known to be good." if len(nodes) < 4 else "Suspect what they share."
        return finding(message, f"{fix} {more}")
    message = f"{name_some(pairs)} failed on {port}, and then passed: at first, the link {symptom}."
    if problem in (SLOW, HIGH_LATENCY):
        return finding(message, "Pairs that run at once may share an uplink.", id="congestion", severity="info")
    return finding(message, f"Run the test again. {fix}", id="intermittent", severity="warning")


def _of_whole_rails(searches: Sequence[Search], threshold_is_default: bool) -> Iterator[Finding]:
    if missed := [search.thresholds for search in searches if search.thresholds.most_miss_threshold]:
        worst = min(missed, key=lambda it: it.usual_gbps or 0)
        rates = f"{worst.usual_gbps:.4g} Gb/s, not {worst.limits.min_gbps:g}"
        message = f"Most links of {len(missed)} rail(s) reach only {rates}."
        at_their_rate = worst.limits.hardware and not any(it.most_miss_rate for it in missed)
        fix = "That is all that these ports can carry." if at_their_rate else FIXES[SLOW]
        fix += " To judge by another figure, give --min-gbps, or set `min_bandwidth_gbps` in the site file."
        severity = "warning" if at_their_rate and threshold_is_default else "error"
        yield Finding(message, fix, id="below-threshold", severity=severity)
    if shares := [search.thresholds.usual_share or 0 for search in searches if search.thresholds.most_miss_rate]:
        message = f"Most links of {len(shares)} rail(s) reach only {min(shares):.0%} of their ports' rate."
        fix = "Check the cards' PCIe generation and width, ACS, the MTU, and whether the switches' uplinks are shared."
        yield Finding(message, fix, id="below-port-rate", severity="warning")
