"""Runs and probe results, laid out for a terminal. Users' text is never read as markup."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from datetime import datetime

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rdma_launch.fabric.assess import Assessment
from rdma_launch.fabric.facts import NodeFacts
from rdma_launch.run.record import Record

_COLOURS = {"completed": "green", "running": "cyan", "failed": "red", "error": "red", "warning": "yellow"}


def show_runs(runs: Iterable[Record]) -> None:
    rows = [
        (
            run["job_id"],
            run["name"],
            _state(run),
            run["step"],
            _reward(run),
            run["transport"]["used"],
            _local_time(run["submitted_at"]),
        )
        for run in runs
    ]
    _table(["JOB", "NAME", "STATE", "STEP", "REWARD", "TRANSPORT", "SUBMITTED"], rows)


def show_run(run: Record) -> None:
    transport, recovery = run["transport"], run["recovery"]
    attempt = run["attempts"][-1] if run["attempts"] else {}
    fields = {
        "Name": run["name"],
        "Job id": run["job_id"],
        "State": _state(run),
        "Reason": run["reason"],
        "Cause": run["cause"],
        "Fix": run["fix"] or None,
        "Attempt": attempt.get("number"),
        "Retries": f"{recovery['used']} of {recovery['retries']} used" if recovery["retries"] else None,
        "Avoiding": ", ".join(recovery["excluded_nodes"]) or None,
        "Nodes": ", ".join(sorted(attempt.get("nodes", []))) or None,
        "Step": run["step"],
        "Reward": _reward(run),
        "Transport": f"{transport['used']} (asked: {transport['requested']}): {transport['reason']}",
        "Proof": _proof(attempt),
        "Rewards": (rewards := attempt.get("reward_transport")) and f"{rewards['used']}: {rewards['reason']}",
        "Degraded": attempt.get("degraded"),
        "Run folder": run["run_dir"],
    }
    for name, value in fields.items():
        if value is not None:
            _print(Text(f"{name + ':':12}") + _cell(value))
    for earlier in run["attempts"][:-1]:
        ending = earlier.get("reason") or "completed"
        _print(_cell(f"Attempt {earlier['number']} (job {earlier['job_id'] or 'local'}): {ending}"))


def _proof(attempt: Record) -> str | None:
    proofs = [node["proof"] for node in attempt.get("nodes", {}).values() if "proof" in node]
    networks, hcas = (sorted({it for proof in proofs for it in proof[key]}) for key in ("networks", "hcas"))
    direct = [proof["gpudirect"] for proof in proofs if proof["gpudirect"] is not None]
    parts = [
        f"NCCL network {', '.join(networks)}" * bool(networks),
        f"ports {', '.join(hcas)}" * bool(hcas),
        f"GPUDirect on {sum(direct)} of {len(direct)} nodes" * bool(direct),
    ]
    return "; ".join(filter(None, parts)) or None


def show_probe(facts: NodeFacts, found: Assessment) -> None:
    _print(Text(f"Fabric: {found.fabric}"))
    ports = [
        (
            port.name,
            port.kind,
            port.state,
            f"{port.rate_gbps:g}" if port.rate_gbps and port.active else None,
            "rail" if port.name in found.rails else f"left out: {found.left_out.get(port.name, 'not used')}",
        )
        for port in facts.ports
    ]
    if ports:
        _print(Text())
        _table(["PORT", "KIND", "STATE", "GB/S", "USE"], ports)
    for name, setting in found.settings.items():
        _print(Text.assemble("\n" * (name == next(iter(found.settings))), (f"{name}={setting.value}", "bold")))
        _print(Text(f"    {setting.reason}", "dim"))
    for finding in found.findings:
        severity = (finding.severity, _COLOURS.get(finding.severity, ""))
        _print(Text.assemble("\n", severity, f": {finding.message} [{finding.id}]\n  fix: {finding.fix}"))


def show_reward_bench(results: Iterable[Record]) -> None:
    def row(result: Record) -> list[object]:
        case = [result["transport"], "on" if result["rdma"] else "off", result["nodes"]]
        if "skipped" in result:
            return [*case, *[None] * 6, f"skipped: {result['skipped']}"]
        times = [*(result["scores"][f"{name}_s"] for name in ("p50", "p99", "jitter")), result["small_operation_s"]]
        verdict = f"missed: {', '.join(result['missed'])}" if result["missed"] else "ok"
        figures = [*(seconds and f"{seconds * 1e6:.0f}" for seconds in times), f"{result['gb_per_s']:.3g}"]
        return [*case, " ".join(result["routes"]), *figures, verdict]

    headings = [
        "TRANSPORT",
        "RDMA",
        "NODES",
        "ROUTE",
        "P50 µs",
        "P99 µs",
        "JITTER µs",
        "SMALL OP µs",
        "GB/S",
        "VERDICT",
    ]
    _table(headings, map(row, results))


def _state(run: Record) -> Text:
    code = f" (exit {run['exit_code']})" if run["state"] == "failed" and run["exit_code"] else ""
    return Text(run["state"] + code, _COLOURS.get(run["state"], ""))


def _reward(run: Record) -> str | None:
    return f"{run['reward']:.3f}" if isinstance(run["reward"], (int, float)) else None


def _local_time(stamp: str | None) -> str | None:
    return f"{datetime.fromisoformat(stamp).astimezone():%Y-%m-%d %H:%M}" if stamp else None


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return Text("-" if value is None else re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(value)))


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    console = Console()
    (console if console.is_terminal else Console(width=1000)).print(table)


def _print(text: Text) -> None:
    Console().print(text, soft_wrap=True)
