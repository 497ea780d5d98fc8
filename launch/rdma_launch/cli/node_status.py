"""sinfo's view of each node, joined with what its health check has said."""

from __future__ import annotations

import collections
import functools
import re
import time
from datetime import datetime, timezone

from rdma_launch.errors import InputError, LaunchError
from rdma_launch.host.health import note
from rdma_launch.host.health.note import Note, with_note
from rdma_launch.run.record import Record
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.formats import gpus_in_gres
from rdma_launch.slurm.nodes import Node, read_nodes
from rdma_launch.util.files import natural_order

# As sites name them among a node's features. site.yml uses the keys.
_FABRIC_FEATURES = {
    "infiniband": r"infiniband|ib|(ib[-_]?)?[qfehnx]dr[0-9]*([-_]?ib)?",
    "roce": r"roce(v?[12])?",
    "efa": r"efa",
    "slingshot": r"slingshot[0-9]*|ss1[01]",
    "omni-path": r"opa|omni[-_]?path",
}


def node_statuses(names: str | None = None, partitions: str | None = None) -> list[Record]:
    try:
        nodes = read_nodes(names, partitions)
    except SlurmError as error:
        raise LaunchError(error.for_a_view()) from None
    if not nodes and (names or partitions):
        asked = [f"is named {names!r}"] * bool(names) + [f"is in the partition {partitions!r}"] * bool(partitions)
        raise InputError.of(f"no node {' and '.join(asked)}", "`rdma-launch nodes` lists them all.")
    now = time.time()
    return [node_status(node, now) for node in sorted(nodes, key=lambda node: natural_order(node.name))]


def node_status(node: Node, now: float) -> Record:
    gpus = gpus_in_gres(node.gres)
    used = gpus_in_gres(node.gres_used)
    told = Note.find(node.comment)
    health, detail = _health(node, told, now)
    return {
        "name": node.name,
        "state": node.state,
        "flags": sorted(node.flags),
        "in_service": node.in_service,
        "responding": "not_responding" not in node.flags,
        "partitions": sorted(node.partitions),
        "cpus": node.cpus,
        "free_cpus": node.idle_cpus if node.in_service else 0,
        "gpus": gpus,
        "free_gpus": max(gpus - used, 0) if node.in_service else 0,
        "gpu_types": sorted(set(re.findall(r"(?:^|,)gpu:([^:,()]+):[0-9]", node.gres))),
        "features": list(node.features),
        "fabric": _fabric(node.features),
        "health": health,
        "health_detail": detail,
        "health_at": told and datetime.fromtimestamp(told.written, timezone.utc).isoformat(),
        "reason": node.reason or None,
        "reason_by": node.reason_by,
        "reason_at": node.reason_at,
        "comment": with_note(node.comment, None) or None,
    }


def totals(nodes: list[Record]) -> Record:
    sums = {key: sum(node[key] for node in nodes) for key in ("in_service", "gpus", "free_gpus")}
    return {
        "nodes": len(nodes),
        **sums,
        "health": dict(collections.Counter(it["health"] for it in nodes).most_common()),
    }


def _health(node: Node, told: Note | None, now: float) -> tuple[str, str | None]:
    if not told:
        return "unchecked", None
    level = note.FAULTY if told.level == note.CLAIMING else told.level
    if not told.fresh(now) or "not_responding" in node.flags:
        return note.UNKNOWN, f"its check is silent, and last said {level}: {told.text}"
    return level, told.text


@functools.cache
def _fabric(features: tuple[str, ...]) -> str | None:
    named = (name for it in features for name, pattern in _FABRIC_FEATURES.items() if re.fullmatch(pattern, it.lower()))
    return next(named, None)
