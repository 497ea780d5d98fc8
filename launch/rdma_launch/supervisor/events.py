"""Takes in what the agents report while the program runs, and puts it on record."""

from __future__ import annotations

import collections

from rdma_launch.channel import Message
from rdma_launch.plan import Plan
from rdma_launch.run.folder import FABRIC_REPORT, PROOF_REPORT
from rdma_launch.run.metrics import parse_step
from rdma_launch.run.record import now
from rdma_launch.supervisor.checkpoints import CheckpointWatch
from rdma_launch.supervisor.failure import LastStep
from rdma_launch.supervisor.proof import Proof
from rdma_launch.supervisor.recorder import RunRecorder, TrafficLog
from rdma_launch.supervisor.transport import Transport
from rdma_launch.supervisor.watchdog import StepTimer


class EventRecorder:
    def __init__(self, journal: RunRecorder, pace: StepTimer, plan: Plan) -> None:
        self._journal, self._pace, self._plan = journal, pace, plan
        self._rewards_known = not plan.verl or plan.runner == "torchrun"  # The SFT trainer has none.
        self.proof = Proof()
        self.planned: Transport | None = None
        self._used: str | None = None
        self._warned_of_host_copies = False
        self.rdma_errors: dict[str, dict[str, str]] = collections.defaultdict(dict)
        self.ports: dict[str, dict[str, Message]] = {}
        self.checkpoints = CheckpointWatch(plan, journal)
        self.paused = False
        self._expects_plug_in = True
        self._traffic = TrafficLog(journal)
        self._stepped = False
        self.last_step = LastStep(journal.attempt)
        self._notices: set[str] = set()

    def take_in(self, event: Message) -> None:
        kind, node = event["kind"], event.get("node", "")
        if kind == "metrics":
            if not self._rewards_known:
                reason = "this trainer did not load the plug-in"
                self._on_rewards({"used": "stock", "reason": reason, "warning": self._expects_plug_in})
            self.checkpoints.look(has_stepped=True)
            self._on_metrics(node, event["line"].encode("latin-1"), event.get("printed", False))
        elif kind == "traffic":
            self._traffic.add(node, event["report"])
        elif kind == "news" and "weight_sync" in event:
            self._on_weight_sync(node, event["weight_sync"])
        elif kind == "news" and "fitted" in event:
            self._on_fitted(event["fitted"])
        elif kind == "news" and "remark" in event:
            self._journal.say(event["remark"])
        elif kind == "news" and LastStep.NEWS.intersection(event):
            self.last_step.on_news(event)
        elif kind == "news":
            self._on_news(event)
        elif kind == "notice" and event["text"] not in self._notices:
            self._notices.add(event["text"])  # All nodes tend to say the same.
            self._journal.warn(f"{node}: {event['text']}")
        elif kind == "configured":
            self._journal.node(node, **event["summary"])
            # Taken out, since the crew keeps each node's message, and this part is large.
            self._journal.report(node, FABRIC_REPORT, self._journal.secrets.redactor.data(event.pop("probe")))
        elif kind == "rank":
            self.proof.add_rank(node, event["name"], event["summary"])
            self._on_evidence(node)
        elif kind == "queue-pairs":
            self.proof.add_queue_pairs(node, event["pairs"])
            self._on_evidence(node)
        elif kind == "rdma-error" and node not in self.ports:
            self.rdma_errors[event["cause"]][node] = event["line"]
        elif kind == "stopping":
            self.ports[node] = event["ports"]

    def write_proof(self, nodes: list[str]) -> None:
        if not self.planned:
            return
        self.checkpoints.look(has_stepped=False)
        self._traffic.flush()
        for node in nodes:
            self._journal.node(node, proof=self.proof.summary(node))
            self._journal.report(node, PROOF_REPORT, {**self.proof.details(node), "ports": self.ports.get(node, {})})
        if weight_sync := self.proof.weight_sync.summary():
            self._journal.note(weight_sync=weight_sync)
        self._journal.transport(self.proof.transport(self.planned))

    def _on_metrics(self, node: str, line: bytes, printed: bool) -> None:
        if printed and not self._plan.verl:
            # A command may do hours of other work after its steps, so they must not start the watchdog.
            self._pace.restart()
        else:
            self._pace.note_step()
        if printed:
            self._journal.printed_metrics(node, line)
        else:
            self._journal.metrics(line)
        if step := parse_step(line, self._journal.attempt):
            self.last_step.reached(step["step"])
        if step and not self._stepped:
            self._stepped = True
            self._journal.note(first_step={"step": step["step"], "ended_at": now(), "seconds": step["step_time_s"]})

    def _on_fitted(self, fitted: Message) -> None:
        """The head has seen the job's VERL, and the program has not started yet."""
        self._expects_plug_in = fitted["on_v1"] is not False
        # A program whose loggers we could not choose may train well and show us no step.
        self._pace.expects_steps = fitted["changed"].get("trainer.logger", "as planned") is not None
        self.last_step.expect(fitted.get("steps") if self._pace.expects_steps else None)
        if fitted["changed"]:
            self._journal.note(verl_overrides_changed=fitted["changed"])
        if fitted["checkpoints"]:
            self.checkpoints.on_settings(fitted["checkpoints"])

    def _on_news(self, news: Message) -> None:
        self._pace.restart()
        self.paused |= news.get("paused", False)
        if "warning" in news:
            self._journal.warn(news["warning"])
            return
        self.checkpoints.on_plug_in()
        if "rewards" in news:
            self._on_rewards(news["rewards"])
        else:
            self.checkpoints.on_news(news)

    def _on_rewards(self, choice: Message) -> None:
        text = f"rewards go by `{choice['used']}`: {choice['reason']}"
        if choice.pop("warning", False):
            self._journal.warn(text)
        elif not self._rewards_known:
            self._journal.say(text)
        self._rewards_known = True
        self._journal.note(reward_transport=choice)

    def _on_weight_sync(self, node: str, report: Message) -> None:
        sync = self.proof.weight_sync
        before = {it["library"]: it["used"] for it in sync.summary()}
        sync.add(node, report)
        if "unfit" in report:
            text = f"the kit's hooks do not fit this {report['library']} ({report['unfit']}), so it goes unwatched"
            self.take_in({"kind": "notice", "node": node, "text": text})
        if changed := [it for it in sync.summary() if it["used"] != before.get(it["library"])]:
            self._journal.note(weight_sync=sync.summary())
            if changed[0]["used"] in ("rdma", "tcp"):
                self._journal.say(f"weight sync {changed[0]['used']}: {changed[0]['reason']}")
        self._on_evidence(node)

    def _on_evidence(self, node: str) -> None:
        if not self.planned:
            return
        summary = self.proof.summary(node)
        self._journal.node(node, proof=summary)
        if summary["gpudirect"] is False and not self._warned_of_host_copies:
            self._warned_of_host_copies = True
            self._journal.warn(f"{node}: NCCL uses RDMA without GPUDirect, so traffic is copied through host memory")
        transport = self.proof.transport(self.planned)
        if transport.used != (self._used or self.planned.used):
            self._used = transport.used
            self._journal.transport(transport)
            if transport.fault and self._plan.rdma == "prefer":
                self._journal.note(tcp_fix=transport.fault.fix)
                self._journal.warn(f"this job runs over TCP, not RDMA. {transport.reason}. {transport.fault.fix}")
            else:
                self._journal.say(f"transport {transport.used}: {transport.reason}")
