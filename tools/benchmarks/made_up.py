"""Made-up run folders of any size, for timing and testing `report`. No figure in them is a measurement."""

from __future__ import annotations

import json
import math
import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import Any

from rdma_launch.fabric.assess import assess
from rdma_launch.fabric.facts import INFINIBAND, NodeFacts, Port
from rdma_launch.fabric_test.result import FILE_NAME
from rdma_launch.plan import Plan
from rdma_launch.run.folder import FABRIC_REPORT, PROOF_REPORT, TRAFFIC_LOG, RunFolder
from rdma_launch.run.record import new_record
from rdma_launch.site_file import Site
from rdma_launch.util.files import write_json
from rdma_launch.verl.metrics import NCCL_TIME, parse_step

_START = datetime(2026, 1, 5, 9, tzinfo=timezone.utc)
_STAGES = {"gen": 20, "old_log_prob": 4, "ref": 3, "adv": 0.2, "update_actor": 11, "update_weights": 2}
# With these, a line is as long as VERL's own: 4 kB.
_UNREAD_FIGURES = 72
RATE_GBPS = 400


def at(seconds: float) -> str:
    return (_START + timedelta(seconds=seconds)).isoformat(timespec="milliseconds")


def node_names(count: int) -> list[str]:
    return [f"gpu{index:04d}" for index in range(1, count + 1)]


def logged_steps(count: int, slowness: float = 1, best: float = 0.8) -> Iterator[dict[str, Any]]:
    """Yield each step's metrics, as VERL's `file` logger has them."""
    chance = random.Random(count)
    unread = {f"made_up/figure_number_{index}": chance.random() for index in range(_UNREAD_FIGURES)}
    for step in range(1, count + 1):
        stages = {f"timing_s/{name}": it * slowness * chance.uniform(0.9, 1.1) for name, it in _STAGES.items()}
        yield {
            **unread,
            **stages,
            "timing_s/step": sum(stages.values()) + 0.5,
            "critic/score/mean": best * (1 - math.exp(-4 * step / count)) + chance.gauss(0, 0.03),
            "actor/entropy": 2 - step / count,
            "response_length/mean": 200 + 300 * step / count + chance.gauss(0, 20),
            NCCL_TIME: 3 * slowness,
            "reward_transport/ucx": 1,
            "reward_transport/aggregation_time_s": chance.uniform(2e-4, 4e-4) * slowness,
        }


def write_steps(folder: RunFolder, logged: Iterable[dict[str, Any]], second_attempt_from: float = math.inf) -> None:
    with open(folder.metrics, "w") as file:
        for step, data in enumerate(logged, 1):
            line = json.dumps({"step": step, "data": data}).encode()
            print(json.dumps(parse_step(line, 1 + (step >= second_attempt_from))), file=file)


def made_up_run(
    path: Path, steps: int = 50, nodes: int = 2, rails: int = 2, used: str = "rdma", seconds: int = 600, **plan: Any
) -> RunFolder:
    """Make the folder of a VERL run that has completed."""
    folder, names = RunFolder(path), node_names(nodes)
    ports = [Port(f"mlx5_{index}", 1, INFINIBAND, "ACTIVE", rate_gbps=RATE_GBPS) for index in range(rails)]
    probe = assess(NodeFacts(ports=ports * (used == "rdma")), Site())
    rank = {"transport": used, "networks": ["IB" if used == "rdma" else "Socket"], "hcas": probe.rails}
    proof = {"ranks": 8, **rank, "gpudirect": used == "rdma" or None, "queue_pairs": 0}
    counters = {"sent_bytes": 10**12, "received_bytes": 10**12, "symbol_error": 0}
    ends = {rail: {"state": "ACTIVE", "counters": counters} for rail in probe.rails}
    for node in names:
        write_json(folder.attempt(1) / node / FABRIC_REPORT, probe.to_json())
        write_json(folder.attempt(1) / node / PROOF_REPORT, {"ranks": {"0": rank}, "queue_pairs": [], "ports": ends})
    transport = {"used": used, "reason": f"NCCL's logs show {used}"}
    summary = {"interface": "eth0", "fabric": probe.fabric, "rails": probe.rails, "proof": proof}
    attempt = {
        "number": 1,
        "job_id": "7",
        "head": names[0],
        "nodes": dict.fromkeys(names, summary),
        "transport": transport,
        "script_started_at": at(100),
        "started_at": at(110),
        "startup_s": {"agents": 2, "preflight": 1, "ray_head": 9, "ray_workers": 7, "checks": 0.5},
        "ready_at": at(130),
        "first_step": {"step": 1, "ended_at": at(250), "seconds": 40},
        "ended_at": at(130 + seconds),
        "exit_code": 0,
    }
    settings = {"name": path.name, "nodes": nodes, "gpus_per_node": 8, "verl": True, "command": [], **plan}
    record = {**new_record(settings["name"], "prefer"), "state": "completed", "exit_code": 0, "attempts": [attempt]}
    record.update(job_id="7", submitted_at=at(0), transport={"requested": "prefer", **transport})
    write_json(folder.record, record)
    write_json(folder.plan, asdict(Plan(run_dir=str(path), workdir=str(path), **settings)))
    write_steps(folder, logged_steps(steps, slowness=1 if used == "rdma" else 2))
    _write_traffic(folder, names, used, RATE_GBPS * rails if used == "rdma" else 25, seconds)
    return folder


def made_up_fabric_test(
    path: Path, nodes: int, rails: int = 2, shifts: Sequence[int] = (1, 2), **result: Any
) -> RunFolder:
    """Make a test where each node sends to those `shifts` further on. The third node's first rail is slow."""
    folder, names, chance = RunFolder(path), node_names(nodes), random.Random(nodes)
    write_json(folder.record, {**new_record(path.name, "require"), "state": "completed", "submitted_at": at(0)})
    links = []
    for number, shift in enumerate(shifts):
        for rail in range(rails):
            for index, source in enumerate(names):
                target, port = names[(index + shift) % nodes], f"mlx5_{rail}:1"
                slow = rail == 0 and "gpu0003" in (source, target)
                ends = {"source": source, "target": target, "rail": rail, "source_port": port, "target_port": port}
                figures = {"gbps": chance.uniform(370, 390) / (4 if slow else 1), "latency_us": chance.uniform(2, 3)}
                links.append({"round": number, **ends, **figures, "memory": "gpu", "problem": "slow" if slow else None})
    finding = {"id": "slow", "severity": "error", "nodes": ["gpu0003"], "port": "mlx5_0:1", "exclude": True}
    finding.update(message="gpu0003 mlx5_0:1 is slow with every peer", fix="Check its cable.")
    all_reduce = [
        {"nodes": size, "tool": "made up", "bus_gbps": 380 - 9 * power, "p50_us": 9 * power, "p99_us": 14 * power}
        for power in range(1, nodes.bit_length())
        for size in [2**power]
    ]
    found = {"findings": [finding]} if nodes > 2 else {}
    whole = {"format": 1, "mode": "rdma", "nodes": names, "links": links, "all_reduce": all_reduce, **found}
    write_json(path / FILE_NAME, {**whole, **result})
    return folder


def _write_traffic(folder: RunFolder, names: Sequence[str], kind: str, rate_gbps: float, seconds: int) -> None:
    """Make up the links' traffic, as often as the agents report it."""
    chance, end = random.Random(seconds), 0
    with open(folder.attempt(1) / TRAFFIC_LOG, "w") as file:
        while end < seconds:
            length = max(1, math.ceil(end / 49))
            end += length
            mean_gbps = rate_gbps * chance.uniform(0.2, 0.4)
            window = {"rate_gbps": rate_gbps, "bytes": int(mean_gbps * length / 8e-9), "peak_gbps": mean_gbps * 2.2}
            for node in names:
                print(json.dumps({"node": node, "at_s": end, "seconds": length, kind: window}), file=file)
