"""Runs a job on the head of a cluster that `ray up` has started, and says what network it used."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rdma_launch.agent.program import program_command
from rdma_launch.agent.scratch import Scratch
from rdma_launch.errors import LaunchError
from rdma_launch.findings import Finding
from rdma_launch.kit import helper_command
from rdma_launch.nccl import RankLog
from rdma_launch.plan import Plan
from rdma_launch.protocol import AnyMessage, CheckPython, Message, Offer, PythonChecked, ask_helper
from rdma_launch.supervisor.proof import Proof
from rdma_launch.supervisor.transport import Transport, decide
from rdma_launch.util import strict_json
from rdma_launch.util.processes import shell_exit_code

# In Ray's environment on each node: the file in which that node has described itself.
STATE_VARIABLE = "RDMA_LAUNCH_NODE_FILE"


def run_job(plan: Plan, kit: Path) -> int:
    """Wait for the nodes, run the program, say which network it used, and return the exit code."""
    import ray

    started = time.time()
    cluster = ray.init(address="auto", logging_level="error", log_to_driver=False)
    nodes = _await_nodes(ray, plan, started)
    planned = _agreed(plan, {name: strict_json.decode(Offer, node["offer"]) for name, node in nodes.items()})
    own = next(node["env"] for node in nodes.values() if node["head"])
    env = {**stated_environment(plan), **own, "RAY_ADDRESS": cluster.address_info["gcs_address"]}
    if plan.verl:
        found = ask(kit, "rdma_launch.verl.config", env, CheckPython(["verl"], plan), PythonChecked) or PythonChecked()
        if plan.preflight:
            refuse_errors(found.findings)
        plan = plan.with_overrides(plan.verl_overrides if found.overrides is None else found.overrides)
    os.makedirs(plan.run_dir, mode=0o700, exist_ok=True)
    code = subprocess.call(program_command(plan, Scratch(kit.parent)), env=env)
    proof = Proof()
    for name, node in _ask_nodes(ray, started).items():
        for file, lines in node["logs"].items():
            log = RankLog()
            for line in lines:
                log.read(line)
            if summary := log.summary():
                proof.add_rank(name, file, summary)
    used = proof.transport(planned)
    print(f"transport: {used.used} (asked: {plan.rdma}): {used.reason}", file=sys.stderr)
    return shell_exit_code(code) or int(plan.rdma == "require" and used.used == "tcp")


def stated_environment(plan: Plan) -> dict[str, str]:
    """Return this process's variables, with those that the site file and the job state."""
    return {**os.environ, **plan.site_of_this_node().env, **plan.env}


def decide_alone(plan: Plan, offer: Offer) -> Transport:
    """Choose a node's transport before it knows the others, by taking them to be like it."""
    return decide(plan.rdma, dict.fromkeys(["this node", "another"][: plan.nodes], offer))


def ask(kit: Path, module: str, env: Mapping[str, str], order: Message, kind: type[AnyMessage]) -> AnyMessage | None:
    """Run one of the agent's checks to its end. One that gives no answer stops nothing."""
    answer, said = ask_helper(helper_command(sys.executable, kit, module), order, kind, env=env)
    if answer is None:
        print(f"warning: a check before the start gave no answer: {said}", file=sys.stderr)
    return answer


def refuse_errors(findings: Sequence[Finding]) -> None:
    """Raise LaunchError with those of the findings that are errors."""
    if errors := [it for it in findings if it.severity == "error"]:
        raise LaunchError(*errors)


def _await_nodes(ray: Any, plan: Plan, started: float) -> dict[str, Any]:
    while (count := sum(node["Alive"] for node in ray.nodes())) < plan.nodes:
        if time.time() - started > plan.start_timeout_s:
            raise LaunchError.of(f"{count} of {plan.nodes} nodes have joined", "`ray monitor cluster.yaml` shows why.")
        time.sleep(0.5)
    return _ask_nodes(ray, started)


def _agreed(plan: Plan, offers: Mapping[str, Offer]) -> Transport:
    transport = decide(plan.rdma, offers)
    if transport.fault and not all(decide_alone(plan, it).fault for it in offers.values()):
        raise LaunchError.of(transport.fault.message, f"{transport.fault.fix} Or render again with --set rdma=off.")
    return transport


def _ask_nodes(ray: Any, since: float) -> dict[str, Any]:
    variable = STATE_VARIABLE

    # Ray sends a nested function whole, so the nodes need not import this module.
    def describe() -> dict[str, Any]:
        import json

        node = json.loads(Path(os.environ[variable]).read_bytes())
        logs = {}
        for file in Path(node["nccl"]).iterdir():
            if file.stat().st_mtime >= since:
                with open(file, errors="replace") as text:
                    logs[file.name] = text.readlines(1 << 20)
        return {**node, "logs": logs}

    task = ray.remote(num_cpus=0)(describe)
    addresses = [node["NodeManagerAddress"] for node in ray.nodes() if node["Alive"]]
    answers = ray.get([task.options(resources={f"node:{address}": 0.001}).remote() for address in addresses])
    return {node["name"]: node for node in answers}
