"""From the agents' first words until all is ready for the program: the preflight, the transport, and Ray."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timezone
from typing import Any

from rdma_launch.channel import Message
from rdma_launch.errors import name_some
from rdma_launch.fabric.facts import INFINIBAND, ROCE
from rdma_launch.plan import Plan
from rdma_launch.preflight.fault import Fault, combined, of_nodes
from rdma_launch.preflight.ring import judge, links_of
from rdma_launch.supervisor.agents import AgentGroup
from rdma_launch.supervisor.outcome import Ended, Outcome
from rdma_launch.supervisor.recorder import RunRecorder
from rdma_launch.supervisor.transport import Transport, compare_rails, decide_for
from rdma_launch.util.processes import read_process

# Waits for one of these kinds of message from each node, and returns the nodes that had sent none by the deadline.
Wait = Callable[[Sequence[str], Sequence[str], float], list[str]]


class Startup:
    def __init__(self, plan: Plan, journal: RunRecorder, crew: AgentGroup, wait: Wait) -> None:
        self._plan, self._journal, self._crew, self._wait = plan, journal, crew, wait
        self._started = time.monotonic()
        self._phases: dict[str, float] = {}

    def run(self) -> Transport:
        try:
            return self._run()
        finally:
            self._journal.note(script_started_at=_script_start(), startup_s=self._phases)

    @contextlib.contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        """Also timed when it fails, which is when its time matters most."""
        started = time.monotonic()
        try:
            yield
        finally:
            self._phases[name] = round(time.monotonic() - started, 3)

    def _run(self) -> Transport:
        crew, plan = self._crew, self._plan
        with self._phase("agents"):
            self._require("offer", crew.nodes, "did not report")
        crew.hub.stop_listening()
        transport = self._judge_offers()
        verbs = crew.heard["offer"][crew.head]["fabric"] in (INFINIBAND, ROCE)
        exchange = plan.preflight and verbs and transport.used == "unknown"
        self._start(exchange)
        if exchange:
            with self._phase("preflight"):
                transport = self._exchange()
        self._journal.transport(transport)
        crew.broadcast("settle", tcp_because=transport.reason if transport.force_tcp else None)
        with self._phase("ray_head" if plan.runner == "ray" else "head"):
            self._require("ready", [crew.head], "did not start Ray's head")
        crew.broadcast("join")
        with self._phase("ray_workers" if plan.runner == "ray" else "workers"):
            self._require("ready", crew.nodes, "did not join Ray")
        self._report_replaced()
        with self._phase("checks"):
            self._require("checked", crew.nodes, "did not finish its checks")
        self._judge_checks()
        what = "Ray is ready" if plan.runner == "ray" else "the agents are ready"
        self._journal.say(f"{what} on {len(crew.nodes)} node(s) after {time.monotonic() - self._started:.1f} s")
        return transport

    def _require(self, kind: str, nodes: Sequence[str], otherwise: str) -> None:
        timeout_s = self._plan.start_timeout_s
        if late := self._wait([kind], nodes, self._started + timeout_s):
            fix = "See `logs --job` and `logs --ray`, or raise `timeouts.start`."
            blamed = tuple(late) if len(late) < len(nodes) else ()
            reason = f"{name_some(late)} {otherwise} within {timeout_s:g} s"
            raise Ended(Outcome.failed(reason, fix, blamed=blamed, transient=True))

    def _judge_offers(self) -> Transport:
        offers = {node: self._crew.heard["offer"][node] for node in self._crew.nodes}
        self._report_findings(about_fabric=len(offers) > 1 and self._plan.rdma != "off")
        transport = decide_for(self._plan, offers)
        if transport.used == "unknown" and (earlier := self._journal.recovery["tcp_because"]):
            transport = Transport.tcp_for(Fault("", earlier, "`resume` tries RDMA again."))
        if transport.fault:
            self._cannot_have_rdma(transport.fault)
        elif transport.used == "unknown" and self._plan.preflight and (fault := compare_rails(offers)):
            self._stop_if_required(fault)
            self._journal.warn(f"{fault.message}, which slows the whole job. {fault.fix}")
            self._journal.note(degraded=fault.message)
        return transport

    def _report_findings(self, about_fabric: bool) -> None:
        nodes_with: dict[str, list[str]] = {}
        for node in self._crew.nodes:
            for finding in self._crew.heard["offer"][node]["findings"]:
                wanted = finding["id"] == "shm-too-small" or (about_fabric and finding["id"] != "no-rdma")
                if wanted and finding["severity"] != "info":
                    nodes_with.setdefault(f"{finding['message']} {finding['fix']}", []).append(node)
        for text, nodes in nodes_with.items():
            self._journal.warn(f"{name_some(nodes)}: {text}")

    def _report_replaced(self) -> None:
        """Say which of the site's and the user's variables the nodes have replaced."""
        nodes_with: dict[tuple[str, str], list[str]] = {}
        for node in self._crew.nodes:
            for it in self._crew.heard["configured"].get(node, {}).get("replaced", ()):
                nodes_with.setdefault((it["severity"], f"{it['message']} {it['fix']}"), []).append(node)
        for (severity, text), nodes in nodes_with.items():
            tell = self._journal.say if severity == "info" else self._journal.warn
            tell(f"{name_some(nodes)}: {text}")

    def _start(self, exchange: bool) -> None:
        crew = self._crew
        reached = collections.Counter(crew.heard["hello"][node]["reached"] for node in crew.nodes[1:] or crew.nodes)
        ports = {name: crew.heard["offer"][crew.head][name] for name in ("gcs_port", "rendezvous_port")}
        for_all = {"head_address": reached.most_common(1)[0][0], "exchange": exchange, **ports}
        hosts = [*crew.nodes, *(crew.heard["offer"][node]["address"] for node in crew.nodes)]
        for rank, node in enumerate(crew.nodes):
            # Every host to every node grows with their square, and only `no_proxy` needs them.
            wanted = crew.heard["offer"][node]["has_proxy"]
            crew.hub.send(node, "start", rank=rank, hosts=hosts if wanted else [], **for_all)

    def _exchange(self) -> Transport:
        def await_answers(kind: str) -> None:
            # The nodes' own limit is the timeout itself. This one is for a driver that hangs.
            deadline = time.monotonic() + 3 * self._plan.preflight_timeout_s
            self._wait([kind, "exchange-failed"], self._crew.nodes, deadline)

        started = time.monotonic()
        fault, links = lead_exchange(self._crew, await_answers)
        seconds = round(time.monotonic() - started, 3)
        self._journal.note(preflight={"passed": fault is None, "links": links, "seconds": seconds})
        if fault:
            self._cannot_have_rdma(fault)
            return Transport.tcp_for(fault)
        self._journal.say(f"RDMA works on all {links} links between neighbours ({seconds:.2f} s)")
        return Transport("unknown", "the fabric passed its preflight, but the job's processes were not seen to use it")

    def _cannot_have_rdma(self, fault: Fault) -> None:
        self._stop_if_required(fault)
        self._journal.note(tcp_fix=fault.fix)
        self._journal.warn(f"this job runs over TCP, not RDMA. {fault.message}. {fault.fix}")

    def _stop_if_required(self, fault: Fault) -> None:
        if self._plan.rdma == "require":
            self._journal.transport(Transport("none", fault.message))
            reason = f"the job requires RDMA, but {fault.message}"
            raise Ended(Outcome.failed(reason, fault.fix, cause=fault.cause, blamed=fault.blamed))

    def _judge_checks(self) -> None:
        faults, of_the_node = {}, True
        for node in self._crew.nodes:
            errors = []
            for problem in self._crew.heard["checked"][node]["problems"]:
                severity = problem.get("severity", "error")
                self._journal.say(f"{severity}: {node}: {problem['message']}. {problem['fix']}")
                errors += [problem] * (severity == "error")
            if errors:
                more = f" (and {len(errors) - 1} more; see `logs --job`)" if len(errors) > 1 else ""
                faults[node] = Fault(errors[0]["cause"], errors[0]["message"] + more, errors[0]["fix"])
                of_the_node &= all(problem.get("node_at_fault") for problem in errors)
        if faults:
            fault = of_nodes(faults, len(self._crew.nodes))
            raise Ended(Outcome.failed(fault.message, fault.fix, cause=fault.cause, blamed=tuple(faults) * of_the_node))


def _script_start() -> str | None:
    """The batch script became the supervisor, so this process is as old as the script."""
    process = read_process(os.getpid())
    if not process:
        return None
    age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - process.start_ticks / os.sysconf("SC_CLK_TCK")
    return datetime.fromtimestamp(time.time() - age_s, timezone.utc).isoformat(timespec="milliseconds")


class _Failed(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def lead_exchange(crew: AgentGroup, await_answers: Callable[[str], None]) -> tuple[Fault | None, int]:
    """The fault, if any, and the number of links that were tried."""

    def answers(kind: str) -> dict[str, Message]:
        await_answers(kind)
        faults = {node: fault for node in crew.nodes if (fault := _fault_of(crew, node, kind))}
        if faults:
            raise _Failed(of_nodes(faults, len(crew.nodes)))
        return crew.heard[kind]

    try:
        opened = answers("opened")
        endpoints = {node: opened[node]["endpoints"] for node in crew.nodes}
        links = links_of({node: list(crew.heard["offer"][node]["rails"]) for node in crew.nodes})
        peers: dict[str, dict[str, dict[str, Any]]] = {node: {} for node in crew.nodes}
        for link in links:
            for end, other in (link, link[::-1]):
                peers[end.node].setdefault(end.rail, {})[end.side] = other.of(endpoints)
        for node in crew.nodes:
            crew.hub.send(node, "connect", peers=peers[node])
        answers("connected")
        crew.broadcast("exchange")
        reports = {node: answer["reports"] for node, answer in answers("exchanged").items()}
    except _Failed as failed:
        return failed.fault, 0
    return combined(judge(links, reports, crew.heard["offer"][crew.head]["fabric"])), len(links)


def _fault_of(crew: AgentGroup, node: str, kind: str) -> Fault | None:
    answer = crew.heard[kind].get(node) or crew.heard["exchange-failed"].get(node)
    if answer is None:
        return Fault("link-down", "its RDMA driver does not answer", "Look for the card's errors in dmesg.")
    fault = answer.get("fault")
    return Fault(fault["cause"], fault["message"], fault["fix"]) if fault else None
