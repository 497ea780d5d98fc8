"""What has changed since an earlier result."""

from typing import Any

from rdma_launch.fabric_test.result import Result, median_gbps
from rdma_launch.fabric_test.search import Limits
from rdma_launch.findings import Finding

# By node and port.
_Speeds = dict[tuple[str, str], float]


def compare(earlier: Result, now: Result) -> dict[str, Any]:
    """Return what has changed, for `--compare`. Across modes, such as RDMA against TCP, only the totals are given."""
    before, after = _port_speeds(earlier), _port_speeds(now)
    share = Limits(None, now.on_hardware).share_of_others

    def far_below(lower: _Speeds, higher: _Speeds) -> list[dict[str, Any]]:
        """List the ports that are far slower in `lower`, the greatest change first."""
        ports = [it for it in lower if earlier.mode == now.mode and lower[it] < share * higher.get(it, 0)]
        ports.sort(key=lambda it: lower[it] / higher[it])
        return [{"node": it[0], "port": it[1], "earlier_gbps": before[it], "gbps": after[it]} for it in ports]

    buses = earlier.bus_gbps
    return {
        "earlier_mode": earlier.mode,
        "earlier_median_gbps": median_gbps(earlier.links),
        "median_gbps": median_gbps(now.links),
        "slower": far_below(after, before),
        "faster": far_below(before, after),
        "all_reduce": [
            {"nodes": it.nodes, "earlier_bus_gbps": buses[it.nodes], "bus_gbps": it.bus_gbps}
            for it in now.all_reduce
            if it.bus_gbps and buses.get(it.nodes)
        ],
        "new": [it.message for it in _only_in(now, earlier)],
        # A fault on a node that was not tested this time has not gone.
        "gone": [it.message for it in _only_in(earlier, now) if set(it.nodes) <= set(now.nodes)],
    }


def _port_speeds(result: Result) -> _Speeds:
    """Return what each port can do both ways with its best partner, since its other partners may be at fault."""
    best: dict[tuple[str, str], dict[str, float]] = {}
    for link in result.links:
        for way, port in (("out", (link.source, link.source_port)), ("in", (link.target, link.target_port))):
            ways = best.setdefault(port, {})
            ways[way] = max(ways.get(way, 0), link.gbps or 0)
    return {port: min(ways.values()) for port, ways in best.items()}


def _only_in(one: Result, other: Result) -> list[Finding]:
    known = {(it.id, *it.nodes) for it in other.findings}
    return [it for it in one.findings if it.severity != "info" and (it.id, *it.nodes) not in known]
