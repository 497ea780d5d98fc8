"""The network that the job really uses, from its own processes, and what `rdma: require` asks of that evidence."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from rdma_launch.causes import RDMA_UNPROVEN, SOCKET_FALLBACK
from rdma_launch.errors import name_some
from rdma_launch.findings import Finding
from rdma_launch.protocol import Event, Looked, Metrics, RankSummary
from rdma_launch.supervisor.outcome import Outcome
from rdma_launch.supervisor.transport import Transport
from rdma_launch.supervisor.weight_sync import WeightSync
from rdma_launch.verl.metrics import parse_step

_SOCKET_FIX = (
    "Look for `NET/IB` and `NET/Plugin` in `logs --nccl`: NCCL found no card, no libibverbs or no plug-in. "
    "`rdma: prefer` allows TCP."
)


# The first step may end before the nodes' first exchange, as when weights are synced after it.
_STEPS_WITHOUT_EVIDENCE = 2
_PREFER = "If the program is not meant to cross nodes over RDMA, as with gloo, write `rdma: prefer`."


class Proof:
    """Weighs NCCL's logs, the queue pairs and the weight sync of all nodes."""

    def __init__(self) -> None:
        self._ranks: dict[str, dict[str, RankSummary]] = collections.defaultdict(dict)
        # By the kind of evidence. Kept in order, since every rank's report asks for the verdict again.
        self._nodes_with: dict[str, list[str]] = collections.defaultdict(list)
        # By a queue pair's own number and its peer's, which nodes that are alike all share:
        # up to two nodes that have them, and each node and port whose other end has not been seen.
        self._owners: dict[tuple[int, int], tuple[str, ...]] = {}
        self._unmatched: dict[tuple[int, int], set[tuple[str, str]]] = collections.defaultdict(set)
        self._connected: dict[str, set[tuple[str, int]]] = collections.defaultdict(set)
        self._socket_networks: set[str] = set()
        self.weight_sync = WeightSync()

    def add_rank(self, node: str, name: str, summary: RankSummary) -> None:
        """Take what one NCCL log shows, in place of its earlier summary."""
        self._ranks[node][name] = summary
        self._note(summary["transport"], node)
        if summary["transport"] == "tcp":
            self._socket_networks.update(summary["networks"])
        if summary.get("nvlink_between_nodes"):
            self._note("nvlink", node)

    def add_queue_pairs(self, node: str, pairs: list[tuple[str, int, int]]) -> None:
        """Count those whose other end the job owns too, on another node. Storage clients' ends are elsewhere."""
        for port, number, peer_number in pairs:
            ours, theirs = (number, peer_number), (peer_number, number)
            if node not in (owners := self._owners.get(ours, ())):
                self._owners[ours] = (*owners[:1], node)
            if any(owner != node for owner in self._owners.get(theirs, ())):
                self._connect(node, port, number)
            else:
                self._unmatched[ours].add((node, port))
            for other_node, other_port in [end for end in self._unmatched.get(theirs, ()) if end[0] != node]:
                self._unmatched[theirs].remove((other_node, other_port))
                self._connect(other_node, other_port, peer_number)

    def over_sockets(self) -> Finding | None:
        """Return the fault, if NCCL or the weight sync reaches other nodes over TCP."""
        nodes = self._nodes_with["tcp"]
        if not nodes:
            return self.weight_sync.over_tcp()
        networks = ", ".join(sorted(self._socket_networks))
        message = f"NCCL on {name_some(nodes)} reaches other nodes over sockets (Using network {networks})"
        return Finding(message, _SOCKET_FIX, id=SOCKET_FALLBACK)

    def transport(self, planned: Transport) -> Transport:
        """Return the transport that the evidence shows, or the planned one while there is none."""
        if planned.used == "tcp":
            return planned
        if fault := self.over_sockets():
            return Transport("tcp", fault.message, fault=fault)
        unknown = self._nodes_with["unknown"]
        if (nodes := self._nodes_with["rdma"]) and not unknown:
            return Transport("rdma", f"NCCL's logs show RDMA between nodes, on {name_some(nodes)}")
        if nodes := self._nodes_with["queue-pairs"]:
            return Transport("rdma", f"the job's processes own connected queue pairs on {name_some(nodes)}")
        if unknown:
            return Transport("unknown", f"NCCL on {name_some(unknown)} uses a network that this release cannot judge")
        if nodes := self._nodes_with["nvlink"]:
            return Transport("none", f"NCCL on {name_some(nodes)} reaches other nodes over NVLink, and needs no fabric")
        return planned

    def shows_a_fast_path(self) -> bool:
        """Say whether any of the program's traffic was seen to cross nodes over RDMA, or over NVLink in its place."""
        return any(self._nodes_with[it] for it in ("rdma", "queue-pairs", "nvlink")) or self.weight_sync.over_rdma()

    def unknown_networks(self) -> list[str]:
        """List the networks of NCCL's that cross nodes, and are known neither as RDMA nor as TCP."""
        ranks = [rank for node in self._nodes_with["unknown"] for rank in self._ranks[node].values()]
        return sorted({network for rank in ranks if rank["transport"] == "unknown" for network in rank["networks"]})

    def summary(self, node: str) -> dict[str, Any]:
        """Return a node's evidence as run.json has it."""
        ranks = self._ranks[node].values()
        direct = [rank["gpudirect"] for rank in ranks if rank["gpudirect"] is not None]
        ports = {port for port, _ in self._connected.get(node, ())}
        return {
            "ranks": len(ranks),
            "networks": sorted({network for rank in ranks for network in rank["networks"]}),
            "hcas": sorted(ports.union(*(rank["hcas"] for rank in ranks))),
            "gpudirect": all(direct) if direct else None,
            "queue_pairs": len(self._connected.get(node, ())),
            "weight_sync": self.weight_sync.on(node),
        }

    def details(self, node: str) -> dict[str, Any]:
        """Return a node's evidence as its proof.json has it."""
        pairs = [{"port": port, "number": number} for port, number in sorted(self._connected.get(node, ()))]
        return {"ranks": self._ranks[node], "queue_pairs": pairs}

    def _connect(self, node: str, port: str, number: int) -> None:
        if node not in self._connected:
            self._note("queue-pairs", node)
        self._connected[node].add((port, number))

    def _note(self, evidence: str, node: str) -> None:
        nodes = self._nodes_with[evidence]
        place = bisect.bisect_left(nodes, node)
        if nodes[place : place + 1] != [node]:
            nodes.insert(place, node)


class Requirement:
    """Judges one attempt. `ask_for_evidence` tells every node to look now, and each then answers with `Looked`."""

    def __init__(self, policy: str, nodes: Sequence[str], proof: Proof, ask_for_evidence: Callable[[], object]) -> None:
        self._required, self._nodes, self._proof, self._ask = policy == "require", nodes, proof, ask_for_evidence
        # By number, since a step may be both logged and printed, and by several nodes.
        self._steps: set[int] = set()
        self._answers: dict[str, Looked] = {}

    def on_event(self, event: Event) -> None:
        """Note a step or a node's answer. The proof must have seen every earlier event."""
        if isinstance(event.message, Looked):
            self._answers[event.node] = event.message
        elif isinstance(event.message, Metrics) and self._lacks_evidence() and not self._is_due():
            if step := parse_step(event.message.line, attempt=0):
                self._steps.add(step["step"])
            if self._is_due():
                self._ask()  # The evidence may only be late: logs are polled, and queue pairs sampled.

    def over_tcp(self) -> Outcome | None:
        """Return the job's end, if it was seen to use TCP."""
        if self._required and (fault := self._proof.over_sockets()):
            return Outcome.refused(replace(fault, message=f"the job requires RDMA, but {fault.message}"))
        return None

    def unproven(self) -> Outcome | None:
        """Return the job's end, if evidence is due and all nodes have looked for it in vain."""
        if len(self._answers) < len(self._nodes) or not self._is_due() or not self._lacks_evidence():
            return None
        reason = f"the job requires RDMA, but showed none by its second step. {self._search()}"
        return Outcome.failed(reason, self._fix(), cause=RDMA_UNPROVEN)

    def doubt(self) -> str | None:
        """Return a warning for a job that has trained, and ended before evidence was due."""
        if self._steps and not self._is_due() and self._lacks_evidence():
            return f"the job requires RDMA, but ended after one step without showing any. {self._search()}"
        return None

    def _is_due(self) -> bool:
        return len(self._steps) >= _STEPS_WITHOUT_EVIDENCE

    def _lacks_evidence(self) -> bool:
        return self._required and len(self._nodes) > 1 and not self._proof.shows_a_fast_path()

    def _search(self) -> str:
        """Say what was looked for, and what was found in its place."""
        if hidden := self._nodes_without(lambda it: it.sees_nccl):
            logs = f"NCCL's settings hide its log on {name_some(hidden)}"
        elif networks := self._proof.unknown_networks():
            logs = f"NCCL's logs name a network that this release cannot judge ({', '.join(networks)})"
        else:
            logs = "no NCCL log shows a communicator that spans nodes"
        if unlisted := self._nodes_without(lambda it: it.sees_queue_pairs):
            pairs = f"the kernel lists no queue pairs on {name_some(unlisted)}"
        else:
            pairs = "the program owns no queue pair between its nodes"
        return f"Looked for: {logs}; {pairs}; and no weight sync went over RDMA"

    def _fix(self) -> str:
        if self._nodes_without(lambda it: it.sees_nccl):
            return (
                f"Remove NCCL_DEBUG, NCCL_DEBUG_SUBSYS and NCCL_DEBUG_FILE from the job's and site's `env`. {_PREFER}"
            )
        return f"`logs --nccl` shows what NCCL did. The program must not change NCCL_DEBUG itself. {_PREFER}"

    def _nodes_without(self, sight: Callable[[Looked], bool]) -> list[str]:
        return sorted(node for node, answer in self._answers.items() if not sight(answer))
