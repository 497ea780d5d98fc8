"""Runs, laid out for a terminal."""

from __future__ import annotations

from collections.abc import Iterable

from rdma_launch.cli.listing import local_time, print_listing
from rdma_launch.cli.views.terminal import COLOURS, Coloured, print_line
from rdma_launch.diagnose.finding import Finding
from rdma_launch.run.record import Record
from rdma_launch.slurm.formats import format_time


def show_runs(runs: Iterable[Record]) -> None:
    rows = [
        (
            run["job_id"],
            run["name"],
            _state(run),
            run.get("attempt"),
            run["step"],
            _reward(run),
            _time_left(run),
            run["transport"]["used"],
            local_time(run["submitted_at"]),
            _waiting(run) or _late(run) or run["cause"] or "",
        )
        for run in runs
    ]
    headings = ["JOB", "NAME", "STATE", "ATTEMPT", "STEP", "REWARD", "LEFT", "TRANSPORT", "SUBMITTED", "WHY"]
    print_listing(headings, rows)


def show_run(run: Record) -> None:
    transport, recovery, state = run["transport"], run["recovery"], _state(run)
    attempt = run["attempts"][-1] if run["attempts"] else {}
    fields = {
        "Name": run["name"],
        "Job id": run["job_id"],
        "State": state,
        "Reason": run["reason"],
        "Waiting": _waiting(run),
        "Late": _late(run),
        "Time left": _time_left(run),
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
        "Weights": "; ".join(f"{it['used']}: {it['reason']}" for it in attempt.get("weight_sync", ())) or None,
        "Rewards": (rewards := attempt.get("reward_transport")) and f"{rewards['used']}: {rewards['reason']}",
        "Degraded": attempt.get("degraded"),
        "Run folder": run["run_dir"],
    }
    for name, value in fields.items():
        if value is not None:
            print_line(f"{name + ':':12}", value)
    for finding in run["diagnosis"]:
        if finding["evidence"] != [run["reason"]] and finding["fatal"]:
            heading, *rest = Finding(**finding).lines()
            for line in (f"{'Diagnosis:':12}{heading}", *rest):
                print_line(line)
    for earlier in run["attempts"][:-1]:
        ending = earlier.get("reason") or "completed"
        print_line(f"Attempt {earlier['number']} (job {earlier['job_id'] or 'local'}): {ending}")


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


def _state(run: Record) -> Coloured:
    code = f" (exit {run['exit_code']})" if run["state"] == "failed" and run["exit_code"] else ""
    # Such as a job that is suspended, or completing.
    other = run["state"] == "running" and run["slurm_state"] not in (None, "RUNNING")
    return Coloured(
        run["state"] + code + (f" ({run['slurm_state'].lower()})" if other else ""), COLOURS.get(run["state"])
    )


def _waiting(run: Record) -> str | None:
    start = run.get("starts_at") and f"may start {local_time(run['starts_at'])}"
    return "; ".join(filter(None, [run.get("why_pending"), start])) or None


def _late(run: Record) -> str | None:
    """Return what the watchdog last saw of a program whose step is overdue."""
    return run["attempts"][-1].get("late") if run["state"] == "running" and run["attempts"] else None


def _time_left(run: Record) -> str | None:
    return None if run.get("time_left_s") is None else format_time(run["time_left_s"])


def _reward(run: Record) -> str | None:
    return f"{run['reward']:.3f}" if isinstance(run["reward"], (int, float)) else None
