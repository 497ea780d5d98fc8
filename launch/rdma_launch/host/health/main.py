"""`rdma-launch-health`: one check of this node, as Slurm runs it."""

from __future__ import annotations

import json
import os
import sys
import syslog
import time
from dataclasses import asdict
from pathlib import Path

from rdma_launch.errors import LaunchError
from rdma_launch.host import system
from rdma_launch.host.health import note
from rdma_launch.host.health.drains import Contact, Drains
from rdma_launch.host.health.examination import SETTINGS, Examination, History, Settings, Verdict
from rdma_launch.host.policy import Policy
from rdma_launch.host.rails import POLICY
from rdma_launch.host.system import load_state, locked, save_state
from rdma_launch.site_file import find_site
from rdma_launch.util import strict_json

_USAGE = """\
Usage: rdma-launch-health [--json] [--release]

Checks this node's RDMA ports once, as Slurm does, and may drain or resume it. Needs root.
--release only undoes the check's own drain, and removes its note from the node's comment."""
_BEST_RATES = "health-rails"
_MEMORY = "rdma-launch-health.json"


def check(settings: Settings, name: str, root: Path, now: float) -> dict[str, str | None]:
    """Examine the node, act on the verdict in Slurm, and return what `--json` prints."""
    history, contact = _recall()
    drains = Drains(settings, name, contact, now)
    verdict, fabric = _examine(settings, history, root, now)
    # Before Slurm is asked, which may take until we are killed.
    _remember(history, contact)
    problem = None
    try:
        if drains.needs_slurm(verdict):
            node = drains.own_node()
            if drains.reopened(node) and verdict.level == note.FAULTY:
                # They may have mended it, so the fault has to last anew.
                history.clear()
                verdict, fabric = _examine(settings, history, root, now)
            drains.settle(node, verdict)
            drains.name_fabric(node, fabric)
    except LaunchError as error:
        problem = error.problems[0].message
    _remember(history, contact)
    return {"node": name, "health": verdict.level, "detail": verdict.text, "action": drains.action, "problem": problem}


def _examine(settings: Settings, history: History, root: Path, now: float) -> tuple[Verdict, str | None]:
    """Return the verdict and the site's fabric. Whatever goes wrong here, the verdict is unknown."""
    try:
        site = find_site(root=root)
        if site.rdma == "off":
            history.clear()
            return Verdict(note.OFF, "the site has turned RDMA off", recovered=True), None
        if load_state("maintenance"):
            # site.yml bounces links, and counts on a drained node to stay so.
            history.clear()
            return Verdict(note.OFF, "site.yml is working on it"), None
        stored, best_rates = load_state(POLICY), load_state(_BEST_RATES)
        policy = Policy.from_json(stored) if stored else None
        examination = Examination(settings, site, policy, history, best_rates, root, now)
        verdict = examination.verdict()
        if examination.best_rates != best_rates:
            save_state(_BEST_RATES, examination.best_rates)
        return verdict, site.fabric
    except Exception as error:
        history.clear()
        why = error.problems[0].message if isinstance(error, LaunchError) else repr(error)
        return Verdict(note.UNKNOWN, f"the check failed: {why}"), None


def _recall() -> tuple[History, Contact]:
    try:
        stored = json.loads((system.RUN / _MEMORY).read_bytes())
        return History(**stored["history"]), Contact(**stored["contact"])
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return History(), Contact()


def _remember(history: History, contact: Contact) -> None:
    stored = {"history": vars(history), "contact": asdict(contact)}
    system.replace_file(system.RUN / _MEMORY, strict_json.dumps(stored).encode())


def main(arguments: list[str]) -> int:
    """Run one check or the release, print and log its result, and return the exit code."""
    if set(arguments) - {"--json", "--release"}:
        asked = bool({"-h", "--help"} & set(arguments))
        print(_USAGE, file=sys.stdout if asked else sys.stderr)
        return 0 if asked else 2
    syslog.openlog("rdma-launch-health")
    try:
        result = _run("--release" in arguments)
    except Exception as error:
        why = str(error) if isinstance(error, (LaunchError, OSError)) else repr(error)
        syslog.syslog(syslog.LOG_ERR, note.one_line(why))
        print(why, file=sys.stderr)
        return 1
    text = f"{result['node']} is {result['health']}: {result['detail']}"
    if result["action"]:
        text += f" ({result['action']})"
        syslog.syslog(syslog.LOG_WARNING, note.one_line(text))
    print(strict_json.dumps(result) if "--json" in arguments else text)
    if result["problem"]:
        syslog.syslog(syslog.LOG_ERR, note.one_line(result["problem"]))
        print(f"error: {result['problem']}", file=sys.stderr)
    return 1 if result["problem"] else 0


def _run(release: bool) -> dict[str, str | None]:
    stored = load_state(SETTINGS)
    if os.geteuid() or not stored:
        raise LaunchError.of("this needs root, on a node with the health check", "Run site.yml, and use sudo.")
    settings = Settings(**stored)
    # slurmd gives its programs next to no environment.
    os.environ.update(settings.environment)
    os.environ["PATH"] = system.environment()["PATH"]
    name = os.environ.get("SLURMD_NODENAME") or settings.node
    with locked("health", patience_s=60 if release else 1):
        if not release:
            return check(settings, name, Path("/"), time.monotonic())
        drains = Drains(settings, name, Contact(), 0)
        drains.release()
        (system.RUN / _MEMORY).unlink(missing_ok=True)
        save_state(_BEST_RATES, {})
        return {"node": name, "health": note.OFF, "detail": "released", "action": drains.action, "problem": None}
