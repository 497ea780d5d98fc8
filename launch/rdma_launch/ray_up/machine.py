"""One machine's part in a cluster that `ray up` starts: its checks, its environment, and then Ray."""

from __future__ import annotations

import hashlib
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from rdma_launch.agent.node import Node
from rdma_launch.agent.ray.daemons import ray_cpus
from rdma_launch.agent.resources import read_grant
from rdma_launch.agent.scratch import Scratch
from rdma_launch.errors import LaunchError
from rdma_launch.findings import Finding
from rdma_launch.plan import AgentConfig, Plan, read_plan
from rdma_launch.protocol import Checked, CheckGpus, Start
from rdma_launch.ray_up import KEY_FILE, RAY_CONFIG
from rdma_launch.ray_up.head import STATE_VARIABLE, ask, decide_alone, refuse_errors, run_job, stated_environment
from rdma_launch.run.secrets import with_secrets
from rdma_launch.util.files import read, replace_file, write_json

# Where `ray up` leaves it.
_TOKEN = "~/.ray/auth_token"
_RAY = [sys.executable, "-m", "ray.scripts.scripts"]
_NOT_FOR_RAY = ("MASTER_ADDR", "MASTER_PORT", "RDMA_LAUNCH_NODE_RANK")


def main(home: str, *command: str) -> None:
    """Run a cluster file's `ray` command in the job's environment, or with no command the job itself."""
    try:
        plan, kit = read_plan(Path(home, "plan.json")), Path(home, "kit")
        if not command:
            sys.exit(run_job(_with_the_shells_secrets(plan), kit))
        if command[:2] == ("ray", "start"):
            sys.exit(_start(_with_the_shells_secrets(plan), kit, command[2:]))
        sys.exit(subprocess.call([*_RAY, *command[1:]]) if command[0] == "ray" else "The job takes no arguments.")
    except (LaunchError, OSError) as error:
        sys.exit(f"{socket.gethostname()}: {error}")


def _with_the_shells_secrets(plan: Plan) -> Plan:
    try:
        return with_secrets(plan, os.environ)
    except LaunchError as error:
        raise LaunchError.of(error.problems[0].message, "Export it in this machine's login shell.") from None


def shared_key(file: Path, is_head: bool) -> str:
    """Return what only the cluster's machines know: Ray's token, or else a random key that the head makes."""
    if token := read(Path(_TOKEN).expanduser()):
        return _digest(token)
    if is_head and not read(file):
        replace_file(file, os.urandom(32).hex().encode())
    if key := read(file):
        return _digest(key)
    fix = "Start it with `ray up`, which copies the file from the head, or copy it yourself."
    raise LaunchError.of(f"this machine has neither Ray's token nor the cluster's key, {file}", fix)


def _start(plan: Plan, kit: Path, flags: Sequence[str]) -> int:
    scratch = Scratch.create(os.environ)
    scratch.kit.symlink_to(kit)
    try:
        is_head = "--head" in flags
        key = shared_key(kit.parent / KEY_FILE, is_head)
        env = _environment(plan, scratch, key, is_head, socket.gethostbyname(_head_in(flags)))
        if plan.preflight and plan.uses_gpus:
            checked = ask(kit, "rdma_launch.preflight.libraries", env, CheckGpus(plan.gpus_per_node), Checked)
            refuse_errors(checked.findings if checked else ())
    except (LaunchError, OSError):
        scratch.remove()
        raise
    ours = [
        f"--node-ip-address={env['RDMA_LAUNCH_NODE_ADDRESS']}",
        f"--num-gpus={plan.ray_gpus}",
        f"--num-cpus={ray_cpus(plan, read_grant(plan, {}))}",
    ]
    return subprocess.call([*_RAY, "start", *ours, *flags], env=env)


def _environment(plan: Plan, scratch: Scratch, key: str, is_head: bool, head_address: str) -> dict[str, str]:
    name, address = socket.gethostname(), _address_towards(head_address)
    config = AgentConfig(
        replace(plan, runner="none"), 1, key, name if is_head else "", [], 0, _digest(plan.run_dir)[:12]
    )
    node = Node(config, scratch, name)
    offer = node.offer(address)
    _tell(name, offer.findings)
    transport = decide_alone(plan, offer)
    if (fault := transport.fault) and plan.rdma == "require":
        raise LaunchError.of(f"the job requires RDMA, but {fault.message.partition(': ')[2]}", fault.fix)
    node.configure(Start("worker", rank=0, head_address=head_address), address)
    _tell(name, node.settle(transport.reason if transport.force_tcp else None).replaced)
    if plan.rdma == "require" and plan.nodes > 1:
        node.insist_on_verbs()  # Nobody watches the logs while the job runs.
    env = {variable: value for variable, value in node.env.items() if variable not in _NOT_FOR_RAY}
    env.update(RAY_USAGE_STATS_ENABLED="0", RAY_USAGE_STATS_REPORT_URL="none://127.0.0.1/")
    # What was inherited or stated may be secret, and the job's own process will have it again.
    known = stated_environment(plan)
    added = {variable: value for variable, value in env.items() if known.get(variable) != value}
    state = scratch.path / "node.json"
    write_json(state, {"name": name, "head": is_head, "offer": asdict(offer), "env": added, "nccl": str(scratch.nccl)})
    return {**env, STATE_VARIABLE: str(state)}


def _tell(name: str, findings: Sequence[Finding]) -> None:
    for finding in findings:
        print(f"{name}: {finding}", file=sys.stderr)


def _head_in(flags: Sequence[str]) -> str:
    if found := re.search(r"--address[= ]([^:\s]+)", " ".join(flags)):
        return found[1]
    return str(json.loads(Path(RAY_CONFIG).expanduser().read_bytes())["provider"]["head_ip"])


def _address_towards(head_address: str) -> str:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((head_address, 1))  # This sends nothing.
        return str(probe.getsockname()[0])


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()
