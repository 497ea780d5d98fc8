"""The node's checks that run beside Ray's start: the RDMA exchange, the GPUs, and VERL's keys."""

from __future__ import annotations

import os
from dataclasses import asdict

from rdma_launch.agent.children import Children, Helper
from rdma_launch.agent.environment import NO_KEY_FIX, OFFLINE_FOR_NO_KEY, ray_problems
from rdma_launch.agent.node import Node
from rdma_launch.agent.program import nsys_problems
from rdma_launch.agent.scratch import Scratch
from rdma_launch.channel import Channel, Message
from rdma_launch.container import verbs_fix
from rdma_launch.plan import Plan
from rdma_launch.preflight.fault import Fault
from rdma_launch.util.processes import describe_exit
from rdma_launch.verl.rules import missing_file


class Preflight:
    def __init__(self, plan: Plan, node: Node, children: Children, scratch: Scratch, channel: Channel) -> None:
        self._plan, self._node, self._children, self._scratch, self._channel = plan, node, children, scratch, channel
        self._exchange: Helper | None = None
        self._checks: dict[int, Helper] = {}
        self._problems: list[Message] = []
        # With the overrides that fit this node's VERL, once it has been looked at.
        self.fitted_plan = plan

    def start(self, exchange: bool) -> None:
        plan, env = self._plan, self._node.env
        if exchange:
            self._exchange = self._helper("exchange")
            self._exchange.order(
                "open",
                libraries=self._node.verbs_libraries(),
                install=verbs_fix(plan.container.host_verbs) if plan.container else None,
                routes=self._node.routes(),
                for_nccl=plan.uses_gpus,
                timeout_s=plan.preflight_timeout_s,
            )
        if plan.preflight and plan.uses_gpus and os.path.exists("/dev/nvidiactl"):
            self._check("cuda", gpus=plan.gpus_per_node)
        if plan.preflight and plan.profiler == "nsys":
            self._problems += nsys_problems(env)
        if plan.runner == "ray" and self._node.head:
            self._problems += ray_problems()
        if self._node.wandb_lacks_key and self._node.head:
            self._problems.append({"message": OFFLINE_FOR_NO_KEY, "fix": NO_KEY_FIX, "severity": "warning"})
        if plan.preflight and plan.verl and self._node.head:
            missing = filter(None, (missing_file(key, path, plan.workdir) for key, path in plan.verl_files))
            self._problems += [{"cause": "missing-file", "message": it.message, "fix": it.fix} for it in missing]
        # Even with no checks, each node that runs the program must fit our overrides to its VERL.
        if plan.verl and (self._node.head or plan.runner == "torchrun"):
            self._check("verl_config", modules=["verl", *["nvtx"] * (plan.profiler == "nsys")], plan=asdict(plan))
        self._report_when_done()

    def pass_on(self, order: Message) -> None:
        if self._exchange:
            self._exchange.order(**order)

    def end_exchange(self) -> None:
        """Its queue pairs must be gone before the program's are looked for."""
        exchange, self._exchange = self._exchange, None
        if exchange:
            exchange.kill()

    def on_exit(self, pid: int, code: int) -> None:
        if self._exchange and pid == self._exchange.pid and code:
            message = f"the RDMA exchange {describe_exit(code)}: {self._exchange.child.last_line()}"
            fault = Fault("rdma-userspace-missing", message, "Check that libibverbs and its providers fit the driver.")
            self._channel.send("exchange-failed", fault=asdict(fault))
        elif check := self._checks.pop(pid, None):
            said = check.child.last_line()  # This also waits for its answer.
            if not check.answered:
                message = f"a check before the start {describe_exit(code)}: {said}"
                self._problems.append({"message": message, "fix": "", "severity": "warning"})
            self._report_when_done()

    def _helper(self, module: str) -> Helper:
        name = "rdma_launch.verl.config" if module == "verl_config" else f"rdma_launch.preflight.{module}"
        return Helper(self._children, self._scratch.kit, name, self._node.env, self._on_answer, module != "verl_config")

    def _check(self, module: str, **order: object) -> None:
        helper = self._helper(module)
        helper.order("check", **order)
        self._checks[helper.pid] = helper

    def _on_answer(self, message: Message) -> None:
        if message["kind"] != "checked":
            self._channel.send(**message)
            return
        if "lacking" in message:
            self._on_verl_checked(message)
        else:
            self._problems += message["problems"]

    def _on_verl_checked(self, message: Message) -> None:
        plan = self._plan
        if "overrides" in message:
            self.fitted_plan = plan.with_overrides(message["overrides"])
        if not self._node.head:
            return
        planned, fitted = plan.verl_overrides, self.fitted_plan.verl_overrides
        changed = {key: fitted.get(key) for key in {**planned, **fitted} if fitted.get(key) != planned.get(key)}
        self._channel.send(
            "news", fitted={"changed": changed, **{it: message.get(it) for it in ("checkpoints", "on_v1", "steps")}}
        )
        if message.get("without"):
            self._problems.append(message["without"])
        if not plan.preflight:
            return
        self._problems += message["problems"]
        if "nvtx" in message["lacking"]:
            text = "VERL needs the nvtx package for nsys, and the job's Python lacks it"
            self._problems.append({"cause": "bad-config", "message": text, "fix": "Install nvtx with pip."})
        if message.get("unchecked"):
            text = f"VERL's keys could not be checked ({message['unchecked']})"
            self._problems.append({"message": text, "fix": "", "severity": "warning"})

    def _report_when_done(self) -> None:
        if not self._checks:
            self._channel.send("checked", problems=self._problems)
