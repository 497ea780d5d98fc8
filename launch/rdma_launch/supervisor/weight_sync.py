"""What Mooncake and NIXL use between the job's nodes, from the reports of the hooks in its processes."""

from __future__ import annotations

import collections
from typing import Any

from rdma_launch.causes import SOCKET_FALLBACK
from rdma_launch.errors import name_some
from rdma_launch.findings import Finding
from rdma_launch.guard.sync_hooks import MOONCAKE, NIXL
from rdma_launch.protocol import SyncReport

# For each reason why a library may be on TCP: what to say of it, and the fix.
_FORCED = ("MC_FORCE_TCP is set", "Remove MC_FORCE_TCP from the shell, the site file or the job's `env`.")
_NO_CARD = {
    MOONCAKE: (
        "it opened no RDMA card",
        "Look for `HCAs` in `logs`. Mooncake needs the rails' libibverbs provider in the job's environment, "
        "and any `device_name` or MC_TE_FILTERS must name a rail.",
    ),
    NIXL: (
        "its UCX opened no RDMA card",
        "Check that NIXL's UCX has verbs support for these cards, and that UCX_TLS and UCX_NET_DEVICES allow them. "
        "UCX_LOG_LEVEL=info in `env` shows its choice.",
    ),
}
_PASSED_OVER = (
    "UCX passed over its RDMA cards",
    "UCX_PROTO_INFO=y in `env` shows its choice. GPU memory needs GPUDirect RDMA, and UCX_TLS must allow `rc`.",
)


class WeightSync:
    """Judges a transfer only when both of its engines are the job's, and on different nodes."""

    def __init__(self) -> None:
        self._libraries: dict[str, _Library] = {}

    def add(self, node: str, report: SyncReport) -> None:
        """Take a hook's report from this node."""
        name = report["library"]
        library = self._libraries.setdefault(name, _Library(name))
        if "unfit" in report:
            library.unfit = report["unfit"]
        elif "peer" in report:
            library.add_transfer(node, report)
        else:
            library.add_engine(node, report)

    def over_tcp(self) -> Finding | None:
        """Return the fault, if a library moves weights between the job's nodes over TCP."""
        return next(filter(None, (library.over_tcp() for library in self._libraries.values())), None)

    def over_rdma(self) -> bool:
        """Say whether a library was seen to move weights between the job's nodes over RDMA."""
        return any(library.used_rdma() for library in self._libraries.values())

    def on(self, node: str) -> dict[str, str]:
        """Return what each library was seen to use from this node."""
        return {name: used for name, library in self._libraries.items() if (used := library.on(node))}

    def summary(self) -> list[dict[str, Any]]:
        """Return the verdict on each library that the job started, as run.json has it."""
        return [library.verdict() for library in self._libraries.values()]


class _Library:
    """Matches one library's transfers with its engines, in whatever order the nodes report them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.unfit: str | None = None
        # By the engine's name, which need not be unique in the job, and then by node.
        self._engines: dict[str, dict[str, SyncReport]] = collections.defaultdict(dict)
        # Transfers by the name of a peer that has not reported. It may never: it may be outside the job.
        self._waiting: dict[str, list[tuple[str, SyncReport]]] = collections.defaultdict(list)
        self._tcp: dict[str, tuple[str, str]] = {}
        self._rdma: set[str] = set()
        self._cards: set[str] = set()
        self._undecided = self._within_a_node = False

    def add_engine(self, node: str, engine: SyncReport) -> None:
        self._engines[engine["engine"]][node] = engine
        for transfer in self._waiting.pop(engine["engine"], []):
            self.add_transfer(*transfer)

    def add_transfer(self, node: str, transfer: SyncReport) -> None:
        own, peers = self._engines[transfer["engine"]].get(node), self._engines[transfer["peer"]]
        if not own or not peers:
            self._waiting[transfer["peer"]].append((node, transfer))
        elif node in peers:
            self._within_a_node = True
        elif len(peers) > 1:
            self._undecided = True
        else:
            self._judge(transfer, {node: own, **peers})

    def over_tcp(self) -> Finding | None:
        if not self._tcp:
            return None
        why, fix = self._tcp[min(self._tcp)]
        message = f"{self._name} on {name_some(sorted(self._tcp))} reaches other nodes over TCP: {why}"
        return Finding(message, fix, id=SOCKET_FALLBACK)

    def used_rdma(self) -> bool:
        return bool(self._rdma)

    def on(self, node: str) -> str | None:
        return "tcp" if node in self._tcp else "rdma" if node in self._rdma else None

    def verdict(self) -> dict[str, Any]:
        used, name = "unknown", self._name
        if fault := self.over_tcp():
            used, reason = "tcp", fault.message
        elif self._undecided:
            reason = f"{name} crosses nodes in a way that this release cannot judge"
        elif self._rdma:
            cards = ", ".join(sorted(self._cards))
            used, reason = "rdma", f"{name} on {name_some(sorted(self._rdma))} reaches other nodes through {cards}"
        elif self.unfit:
            reason = f"the kit's hooks do not fit this {name} ({self.unfit})"
        elif self._within_a_node:
            used, reason = "none", f"{name}'s transfers stay within a node"
        else:
            reason = f"{name} has started, and no transfer between the job's nodes was seen"
        return {"library": name, "used": used, "reason": reason, "fix": fault.fix if fault else None}

    def _judge(self, transfer: SyncReport, ends: dict[str, SyncReport]) -> None:
        """Weigh one transfer. `ends` holds the engine that began it, and then its peer, each by its node."""
        own, peer = ends.values()
        if self._name == MOONCAKE:
            on_tcp = [node for node, engine in ends.items() if engine["transport"] == "tcp"]
            on_rdma = own["transport"] == peer["transport"] == "rdma"
            if on_rdma and not transfer["done"]:
                return
        else:
            # Either end may have made the connection. The process's other sockets are not UCX's.
            moved = sum(count for port, to, count in transfer["tcp"] if port in own["ports"] or to in peer["ports"])
            lacking = [node for node, engine in ends.items() if not engine["cards"]]
            on_tcp = (lacking or list(ends)) if 2 * moved >= transfer["size"] else []
            on_rdma = not lacking and not own["nvlink"]
        if on_tcp:
            self._tcp.update({node: self._why_tcp(ends[node]) for node in on_tcp})
        elif on_rdma:
            self._rdma.update(ends)
            self._cards.update(own["cards"], peer["cards"])
        else:
            self._undecided = True

    def _why_tcp(self, engine: SyncReport) -> tuple[str, str]:
        if engine.get("forced"):
            return _FORCED
        return _PASSED_OVER if engine["cards"] else _NO_CARD[self._name]
