"""What `rdma: require` asks of a running job: no TCP between its nodes, and evidence of RDMA by its second step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from rdma_launch.channel import Message
from rdma_launch.errors import name_some
from rdma_launch.run.metrics import parse_step
from rdma_launch.supervisor.outcome import Outcome
from rdma_launch.supervisor.proof import Proof

UNPROVEN = "rdma-unproven"

# The first step may end before the nodes' first exchange, as when weights are synced after it.
_STEPS_WITHOUT_EVIDENCE = 2
_PREFER = "If the program is not meant to cross nodes over RDMA, as with gloo, write `rdma: prefer`."


class Requirement:
    """Judges one attempt. `ask_for_evidence` tells every node to look now, and each then answers with `looked`."""

    def __init__(self, policy: str, nodes: Sequence[str], proof: Proof, ask_for_evidence: Callable[[], None]) -> None:
        self._required, self._nodes, self._proof, self._ask = policy == "require", nodes, proof, ask_for_evidence
        # By number, since a step may be both logged and printed, and by several nodes.
        self._steps: set[int] = set()
        self._answers: dict[str, Message] = {}

    def take_in(self, event: Message) -> None:
        """Note a step or a node's answer. The proof must have seen every earlier event."""
        if event["kind"] == "looked":
            self._answers[event["node"]] = event
        elif event["kind"] == "metrics" and self._lacks_evidence() and not self._is_due():
            if step := parse_step(event["line"].encode("latin-1"), attempt=0):
                self._steps.add(step["step"])
            if self._is_due():
                self._ask()  # The evidence may only be late: logs are polled, and queue pairs sampled.

    def over_tcp(self) -> Outcome | None:
        """Return the job's end, if it was seen to use TCP."""
        if self._required and (fault := self._proof.over_sockets()):
            return Outcome.failed(f"the job requires RDMA, but {fault.message}", fault.fix, cause=fault.cause)
        return None

    def unproven(self) -> Outcome | None:
        """Return the job's end, if evidence is due and all nodes have looked for it in vain."""
        if len(self._answers) < len(self._nodes) or not self._is_due() or not self._lacks_evidence():
            return None
        reason = f"the job requires RDMA, but showed none by its second step. {self._search()}"
        return Outcome.failed(reason, self._fix(), cause=UNPROVEN)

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
        if hidden := self._nodes_without("sees_nccl"):
            logs = f"NCCL's settings hide its log on {name_some(hidden)}"
        elif networks := self._proof.unknown_networks():
            logs = f"NCCL's logs name a network that this release cannot judge ({', '.join(networks)})"
        else:
            logs = "no NCCL log shows a communicator that spans nodes"
        if unlisted := self._nodes_without("sees_queue_pairs"):
            pairs = f"the kernel lists no queue pairs on {name_some(unlisted)}"
        else:
            pairs = "the program owns no queue pair between its nodes"
        return f"Looked for: {logs}; {pairs}; and no weight sync went over RDMA"

    def _fix(self) -> str:
        if self._nodes_without("sees_nccl"):
            return (
                f"Remove NCCL_DEBUG, NCCL_DEBUG_SUBSYS and NCCL_DEBUG_FILE from the job's and site's `env`. {_PREFER}"
            )
        return f"`logs --nccl` shows what NCCL did. The program must not change NCCL_DEBUG itself. {_PREFER}"

    def _nodes_without(self, sight: str) -> list[str]:
        return sorted(node for node, answer in self._answers.items() if not answer[sight])
