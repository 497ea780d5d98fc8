"""The node's checks that run beside Ray's start: the RDMA exchange, the GPUs, and VERL's keys."""

from __future__ import annotations

import os
from dataclasses import replace

from rdma_launch import protocol
from rdma_launch.agent.children import Children, Helper
from rdma_launch.agent.environment import NO_KEY_FIX, OFFLINE_FOR_NO_KEY, ray_problems
from rdma_launch.agent.node import Node
from rdma_launch.agent.program import nsys_problems
from rdma_launch.agent.scratch import Scratch
from rdma_launch.causes import BAD_CONFIG, MISSING_FILE, RDMA_USERSPACE_MISSING
from rdma_launch.container import verbs_fix
from rdma_launch.findings import Finding
from rdma_launch.plan import Plan
from rdma_launch.protocol import Link, Message
from rdma_launch.util.processes import describe_exit
from rdma_launch.verl.rules import missing_file


class Preflight:
    """Runs each check in a helper process, since a driver can hang or crash, and sends their findings together."""

    def __init__(self, plan: Plan, node: Node, children: Children, scratch: Scratch, link: Link) -> None:
        self._plan, self._node, self._children, self._scratch, self._link = plan, node, children, scratch, link
        self._exchange: Helper | None = None
        self._checks: dict[int, Helper] = {}
        self._findings: list[Finding] = []
        # With the overrides that fit this node's VERL, once it has been looked at.
        self.fitted_plan = plan

    def start(self, exchange: bool) -> None:
        """Begin all checks that apply to this node, and with `exchange` open its rails."""
        plan, node = self._plan, self._node
        if exchange:
            install = verbs_fix(plan.container.host_verbs) if plan.container else None
            order = protocol.Open(
                node.verbs_libraries(), node.routes(), plan.uses_gpus, plan.preflight_timeout_s, install
            )
            self._exchange = self._helper("rdma_launch.preflight.exchange", order)
        if plan.preflight and plan.uses_gpus and os.path.exists("/dev/nvidiactl"):
            self._check("rdma_launch.preflight.libraries", protocol.CheckGpus(plan.gpus_per_node))
        if plan.preflight and plan.profiler == "nsys":
            self._findings += nsys_problems(node.env)
        if plan.runner == "ray" and node.head:
            self._findings += ray_problems()
        if node.wandb_lacks_key and node.head:
            self._findings.append(Finding(OFFLINE_FOR_NO_KEY, NO_KEY_FIX, severity="warning"))
        if plan.preflight and plan.verl and node.head:
            missing = filter(None, (missing_file(key, path, plan.workdir) for key, path in plan.verl_files))
            self._findings += [replace(it, id=MISSING_FILE) for it in missing]
        # Even with no checks, each node that runs the program must fit our overrides to its VERL.
        if plan.is_sft or (plan.verl and node.head):
            modules = ["verl", "nvtx"] if plan.profiler == "nsys" else ["verl"]
            self._check("rdma_launch.verl.config", protocol.CheckPython(modules, plan))
        self._report_when_done()

    def pass_on(self, order: Message) -> None:
        """Give the exchange its next order."""
        if self._exchange:
            self._exchange.order(order)

    def end_exchange(self) -> None:
        """Kill the exchange, whose queue pairs must be gone before the program's are looked for."""
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.kill()

    def on_exit(self, pid: int, code: int) -> None:
        """Take the end of any of the agent's processes, which may be one of the helpers."""
        if self._exchange and pid == self._exchange.pid and code:
            message = f"the RDMA exchange {describe_exit(code)}: {self._exchange.child.last_line()}"
            fix = "Check that libibverbs and its providers fit the driver."
            self._link.send(protocol.ExchangeFailed(Finding(message, fix, id=RDMA_USERSPACE_MISSING)))
        elif check := self._checks.pop(pid, None):
            said = check.child.last_line()  # This also waits for its answer.
            if not check.answered:
                message = f"a check before the start {describe_exit(code)}: {said}"
                self._findings.append(Finding(message, severity="warning"))
            self._report_when_done()

    def _helper(self, module: str, order: Message) -> Helper:
        bare = not isinstance(order, protocol.CheckPython)
        helper = Helper(self._children, self._scratch.kit, module, self._node.env, self._on_answer, bare)
        helper.order(order)
        return helper

    def _check(self, module: str, order: Message) -> None:
        helper = self._helper(module, order)
        self._checks[helper.pid] = helper

    def _on_answer(self, answer: Message) -> None:
        if isinstance(answer, protocol.PythonChecked):
            self._on_verl_checked(answer)
        elif isinstance(answer, protocol.Checked):
            self._findings += answer.findings
        else:
            self._link.send(answer)

    def _on_verl_checked(self, found: protocol.PythonChecked) -> None:
        plan = self._plan
        if found.overrides is not None:
            self.fitted_plan = plan.with_overrides(found.overrides)
        if not self._node.head:
            return
        planned, fitted = plan.verl_overrides, self.fitted_plan.verl_overrides
        changed = {key: fitted.get(key) for key in {**planned, **fitted} if fitted.get(key) != planned.get(key)}
        self._link.send(protocol.VerlFitted(changed, found.checkpoints, found.on_v1, found.steps))
        if found.without:
            self._findings.append(found.without)
        if not plan.preflight:
            return
        self._findings += found.findings
        if "nvtx" in found.lacking:
            message = "VERL needs the nvtx package for nsys, and the job's Python lacks it"
            self._findings.append(Finding(message, "Install nvtx with pip.", id=BAD_CONFIG))
        if found.unchecked:
            self._findings.append(Finding(f"VERL's keys could not be checked ({found.unchecked})", severity="warning"))

    def _report_when_done(self) -> None:
        if not self._checks:
            self._link.send(protocol.Checked(tuple(self._findings)))
