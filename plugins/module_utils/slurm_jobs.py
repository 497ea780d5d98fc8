"""Which jobs a new slurm.conf would end, or keep from ever starting.

When slurmctld starts, it fails every job that names a partition or a node which its configuration lacks.
"""

from __future__ import annotations

import collections
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from .rdma_launch.errors import LaunchError, name_some
from .rdma_launch.findings import Finding
from .slurm_node import ask

# Under a change of these, slurmctld forgets its jobs, or slurmd loses hold of their processes.
_KEPT_FOR_ALL_JOBS = ("statesavelocation", "selecttype", "slurmuser")
_KEPT_FOR_RUNNING_JOBS = ("slurmdspooldir", "proctracktype", "switchtype", "authtype", "slurmctldport", "slurmdport")
_JOBS_NAMED = 8


@dataclass(frozen=True)
class Job:
    id: str
    user: str
    queued: bool
    partitions: Sequence[str]
    size: int
    # Where it runs, and the nodes that it asked for.
    nodes: Sequence[str] = ()
    required: Sequence[str] = ()

    def __str__(self) -> str:
        return f"{self.id} ({self.user}, {'queued' if self.queued else 'running'})"


@dataclass(frozen=True)
class Layout:
    """A configuration, with Slurm's keys in lower case."""

    options: Mapping[str, str]
    nodes: Mapping[str, Mapping[str, str]]
    partitions: Mapping[str, Sequence[str]]
    # Of the partitions.
    states: Mapping[str, str]

    @classmethod
    def parse(cls, text: str) -> Layout:
        """Read a slurm.conf, or what `scontrol --oneliner show` prints of nodes and partitions."""
        options: dict[str, str] = {}
        nodes: dict[str, Mapping[str, str]] = {}
        partitions: dict[str, Sequence[str]] = {}
        states: dict[str, str] = {}
        for line in text.splitlines():
            pairs = re.findall(r'(?:^|\s)(\w+)=(?:"([^"]*)"|(\S*))', "" if line.startswith("#") else line)
            # Of a key that comes twice, the later is a part of someone's reason or comment.
            fields = {key.lower(): quoted or plain for key, quoted, plain in reversed(pairs)}
            first = pairs[0][0].lower() if pairs else None
            if first == "nodename":
                nodes.update(dict.fromkeys(host_names(fields[first]), fields))
            elif first == "partitionname":
                listed = fields.get("nodes", "")
                partitions[fields[first]] = list(nodes) if listed.upper() == "ALL" else host_names(listed)
                states[fields[first]] = fields.get("state", "UP")
            else:
                options.update(fields)
        return cls(options, nodes, partitions, states)


@functools.cache
def host_names(host_list: str) -> list[str]:
    if host_list in ("", "(null)"):
        return []
    return _asked("scontrol", "show", "hostnames", host_list).split() if "[" in host_list else host_list.split(",")


def read_jobs() -> list[Job]:
    jobs = []
    for line in _asked("squeue", "--all", "--noheader", "--format=%i|%u|%T|%P|%D|%N|%n").splitlines():
        id, user, state, partitions, size, *lists = line.split("|")
        nodes, required = map(host_names, lists)
        # A size may be a range, and from 1,024 on it has a K.
        least = re.match(r"([0-9.]+)(K?)", size)
        count = int(float(least[1]) * (1024 if least[2] else 1)) if least else 1
        jobs.append(Job(id, user, not nodes or state == "PENDING", partitions.split(","), count, nodes, required))
    return jobs


def running_layout() -> Layout:
    """Ask the controller, which may not have read the file that is on its disk."""
    config = re.findall(r"^(\w+)\s+= ([^\s(]*)", _asked("scontrol", "show", "config"), re.MULTILINE)
    shown = Layout.parse("".join(_asked("scontrol", "--all", "--oneliner", "show", it) for it in ("node", "partition")))
    return replace(shown, options={key.lower(): value for key, value in config})


def _asked(*command: str) -> str:
    result = ask(*command)
    if result.code:
        raise LaunchError.of(f"`{command[0]}` has no answer: {result.ending}")
    return result.stdout


def harms(job: Job, old: Layout, new: Layout) -> Iterator[str]:
    """Say what the change would take from this job."""
    for key in _KEPT_FOR_ALL_JOBS + (() if job.queued else _KEPT_FOR_RUNNING_JOBS):
        if key in old.options and key in new.options and old.options[key].lower() != new.options[key].lower():
            yield f"{key} would change from {old.options[key]} to {new.options[key]}"
    yield from (f"the partition {name} would go" for name in job.partitions if name not in new.partitions)
    places = [name for name in job.partitions if name in new.partitions]
    before, after = ([set(it.partitions.get(name, ())) for name in places] for it in (old, new))
    for node in dict.fromkeys([*job.nodes, *job.required]):
        if node not in old.nodes:
            continue
        if node not in new.nodes:
            yield f"the node {node} would go"
        elif not job.queued and _reshaped(old.nodes[node], new.nodes[node]):
            yield f"the address, cores or GPUs of {node} would change"
        elif job.queued and node in set().union(*before) - set().union(*after):
            yield f"the node {node} would leave the partition {places[0]}"
    if job.queued and places and (room := max(map(len, after))) < job.size <= max(map(len, before)):
        yield f"the partition {places[0]} would have only {room} node(s)"


def _reshaped(old: Mapping[str, str], new: Mapping[str, str]) -> bool:
    """Slurm aborts a node's jobs at another count of cores or of GPUs, and at the loss of a GPU's type."""
    before, after = _gpus(old), _gpus(new)
    other_gpus = sum(before.values()) != sum(after.values()) or any(after[it] != before[it] for it in before if it)
    other_cores = None not in (_cores(old), _cores(new)) and _cores(old) != _cores(new)
    return other_gpus or other_cores or old.get("nodeaddr") != new.get("nodeaddr", old.get("nodeaddr"))


def _cores(node: Mapping[str, str]) -> int | None:
    factors = [node.get("sockets", ""), node.get("corespersocket", "")]
    return math.prod(map(int, factors)) if all(map(str.isdigit, factors)) else None


def _gpus(node: Mapping[str, str]) -> collections.Counter[str]:
    """Count them by type, from a list such as `gpu:h100:8(S:0-1),shard:64`."""
    counts: collections.Counter[str] = collections.Counter()
    for kind, count in re.findall(r"(?:^|,)gpu:(?:([^:,(]+):)?([0-9]+)(?![\w:])", node.get("gres", "")):
        counts[kind] += int(count)
    return counts


def removed(old: Layout, new: Layout) -> dict[str, list[str]]:
    """List the nodes and partitions that would go, by the key under which scontrol takes them."""
    gone = {
        "NodeName": [name for name in old.nodes if name not in new.nodes],
        "PartitionName": [name for name in old.partitions if name not in new.partitions],
    }
    return {key: names for key, names in gone.items() if names}


def refusals(harmed: Mapping[str, Sequence[Job]]) -> list[Finding]:
    fix = "Wait for them, move them with `scontrol update job`, or cancel them. Then run this again."
    return [
        Finding(f"{harm}, and these jobs with it: {name_some(list(map(str, jobs)), _JOBS_NAMED)}", fix)
        for harm, jobs in harmed.items()
    ]


def jobs_by_harm(jobs: Sequence[Job], old: Layout, new: Layout) -> dict[str, list[Job]]:
    harmed = collections.defaultdict(list)
    for job in jobs:
        for harm in harms(job, old, new):
            harmed[harm].append(job)
    return harmed
