"""Writes what node_exporter lacks, for its textfile collector: the ports, the rails' drift, and the jobs.

rdma-launch-metrics.service runs this on each node, as root. Standard library only. Usage: TEXTFILE_FOLDER INTERVAL_S
"""

from __future__ import annotations

import array
import contextlib
import fcntl
import functools
import json
import os
import pwd
import re
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rdma_launch.fabric.assess import assess
from rdma_launch.fabric.counters import read_counter, read_counters
from rdma_launch.fabric.facts import ROCE, Port
from rdma_launch.fabric.interfaces import members_of
from rdma_launch.fabric.node import read_node
from rdma_launch.fabric.rails import compute_ports
from rdma_launch.host.policy import Policy, interface_of
from rdma_launch.host.rails import POLICY, differences
from rdma_launch.host.system import load_state, locked, make_folder, real_user, replace_file, step_of
from rdma_launch.run.metrics import FIGURES, LONGEST_MESSAGE, LONGEST_TEXT, SOCKET, TEXTS
from rdma_launch.site_file import find_site
from rdma_launch.util.processes import in_background, read_process

# Reading the QoS runs a program for each rail.
_ROUNDS_BETWEEN_DRIFT = 8
_ESCAPES = {"\\": "\\\\", '"': '\\"', "\n": "\\n"}

_SIOCETHTOOL = 0x8946
_GSTRINGS, _GSTATS, _GSSET_INFO = 0x1B, 0x1D, 0x37
_STATISTICS = 1
_NAME_BYTES = 32
# The kernel ignores the size that it is given, and a card that gains queues between two calls has more to write.
_SPARE = 1 << 15

# Besides those that the probe gives a job. The second line is Soft-RoCE's, and the third EFA's.
_ERRORS = """
    implied_nak_seq_err rnr_nak_retry_err roce_adp_retrans rx_icrc_encapsulated req_transport_retries_exceeded
    out_of_seq_request rcvd_seq_err rcvd_rnr_err completer_retry_err retry_exceeded_err
    rx_drops retrans_timeout_events impaired_remote_conn_events unresponsive_remote_events
"""
_CONGESTION = ("np_ecn_marked_roce_packets", "np_cnp_sent", "rp_cnp_handled", "rp_cnp_ignored", "port_xmit_wait")
# As mlx5, bnxt_en and ice name them.
_PAUSES = (
    re.compile(r"(?P<way>[rt]x)_(?:prio(?P<priority>[0-7])|global)_pause(?P<duration>_duration)?"),
    re.compile(r"(?P<way>[rt]x)_pfc_ena_frames_pri(?P<priority>[0-7])"),
    re.compile(r"(?P<way>[rt]x)_priority_(?P<priority>[0-7])_xoff\.nic"),
)

# These bound each round, so that no job can keep the collector busy.
_MOST_MESSAGES = 1000
_ACCEPTING_S = 0.5


@dataclass(frozen=True)
class Sample:
    """Holds one value of a Prometheus series."""

    name: str
    help: str
    labels: Mapping[str, object]
    value: float


def main(folder: Path, interval_s: float) -> None:
    """Write each part for ever, in a thread and a file of its own, so that a tool which hangs holds up no other."""
    make_folder(Path(SOCKET).parent)
    jobs = JobSeries(SOCKET, read_jobs)
    in_background(_keep_writing, folder, "ports", lambda: port_samples(Path("/")), interval_s)
    in_background(_keep_writing, folder, "drift", _drift_samples, _ROUNDS_BETWEEN_DRIFT * interval_s)
    _keep_writing(folder, "jobs", jobs.samples, interval_s)


def _keep_writing(folder: Path, part: str, collect: Callable[[], Iterable[Sample]], interval_s: float) -> None:
    failure = None
    while True:
        started, earlier = time.monotonic(), failure
        if (failure := write_part(folder, part, collect)) and failure != earlier:
            print(f"{part}: {failure}", file=sys.stderr, flush=True)
        time.sleep(max(interval_s - (time.monotonic() - started), interval_s / 2))


def write_part(folder: Path, part: str, collect: Callable[[], Iterable[Sample]]) -> str | None:
    """Write one part's file, and return what went wrong, if anything. A part that fails shows no old figures."""
    samples, failure, labels = [], None, {"part": part}
    try:
        samples = list(collect())
    except Exception as error:
        failure = f"{type(error).__name__}: {error}"
    samples.append(Sample("rdma_collector_success", "1 if this part could be read.", labels, failure is None))
    samples.append(Sample("rdma_collector_timestamp_seconds", "When this part was read.", labels, time.time()))
    try:
        replace_file(folder / f"rdma-launch-{part}.prom", render(samples).encode())
    except OSError as error:
        return str(error)
    return failure


def render(samples: Iterable[Sample]) -> str:
    """Return Prometheus' text format. One bad line would lose the whole file, so of equal series the last counts."""
    families: dict[str, dict[str, Sample]] = {}
    for sample in samples:
        labels = ",".join(f'{key}="{_escaped(str(it))}"' for key, it in sample.labels.items() if it is not None)
        families.setdefault(sample.name, {})[labels] = sample
    lines = []
    for name, series in families.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        lines += [f"# HELP {name} {next(iter(series.values())).help}", f"# TYPE {name} {kind}"]
        lines += [f"{name}{{{labels}}} {+sample.value}" for labels, sample in series.items()]
    return "".join(f"{line}\n" for line in lines)


def _escaped(text: str) -> str:
    return "".join(_ESCAPES.get(it) or (it if it.isprintable() else "\ufffd") for it in text)


def port_samples(root: Path) -> Iterator[Sample]:
    """Yield the probe's findings, and each rail's state and counters."""
    site = find_site(root=root)
    # This service's memlock limit is not the jobs'.
    facts = replace(read_node(root, {}), memlock_limit_bytes=None)
    found = assess(facts, site)
    yield Sample("rdma_site_rdma_off", "1 after a rollback, when jobs are meant to use TCP.", {}, site.rdma == "off")
    for finding in found.findings:
        subject = re.match(r"(\S+): ", finding.message)
        labels = {"id": finding.id, "severity": finding.severity, "subject": subject and subject[1]}
        yield Sample("rdma_finding", "A finding of the probe.", {**labels, "message": finding.message}, 1)
    for port in compute_ports(facts.ports, facts.gpus, site):
        yield from _of_port(port, root)


def _of_port(port: Port, root: Path) -> Iterator[Sample]:
    labels = {"device": port.device, "port": port.number}
    interface = interface_of(port, root)
    about = {"fabric": port.kind, "interface": interface, "model": port.model, "firmware": port.firmware}
    yield Sample("rdma_port_info", "A rail: a port of the compute fabric.", {**labels, **about}, 1)
    yield Sample("rdma_port_active", "1 while the rail is ACTIVE.", labels, port.active)
    if port.active and port.rate_gbps:
        yield Sample("rdma_port_rate_bytes_per_second", "The link's rate, each way.", labels, port.rate_gbps * 125e6)
    counts = {name: read_counter(root, port.name, name) for name in _ERRORS.split()}
    for name, count in {**read_counters(root, port.name), **counts}.items():
        if count is not None and name.startswith(("sent_", "received_")):
            yield Sample(f"rdma_port_{name}_total", "For where node_exporter cannot read the card.", labels, count)
        elif count is not None:
            yield Sample("rdma_port_errors_total", "Errors, by the driver's name.", {**labels, "counter": name}, count)
    for name in _CONGESTION:
        if (count := read_counter(root, port.name, name)) is not None:
            named = {**labels, "counter": name}
            yield Sample("rdma_port_congestion_total", "Signs of congestion, by the driver's name.", named, count)
    if port.kind == ROCE and interface:
        for member in members_of(interface, root):
            yield from _pause_samples(read_statistics(member), {**labels, "interface": member})


def _pause_samples(statistics: Mapping[str, int], labels: Mapping[str, object]) -> Iterator[Sample]:
    for name, count in statistics.items():
        if name == "tx_pause_storm_error_events":
            yield Sample("rdma_pfc_storms_total", "Times that the card paused until it gave up.", labels, count)
        for found in filter(None, (pattern.fullmatch(name) for pattern in _PAUSES)):
            direction = "received" if found["way"] == "rx" else "sent"
            named = {**labels, "priority": found["priority"] or "all", "direction": direction}
            if found.groupdict().get("duration"):
                yield Sample("rdma_pfc_paused_seconds_total", "Time under pause.", named, count / 1e6)
            else:
                yield Sample("rdma_pfc_pauses_total", "Pause frames.", named, count)


def read_statistics(interface: str) -> dict[str, int]:
    """Return what `ethtool -S` shows: nothing for a card that has no statistics, or is gone."""
    try:
        info = _ethtool(interface, struct.pack("IIQ", _GSSET_INFO, 0, 1 << _STATISTICS), 4)
        room = struct.unpack_from("I", info, 16)[0] + _SPARE
        names = _ethtool(interface, struct.pack("III", _GSTRINGS, _STATISTICS, 0), room * _NAME_BYTES)
        values = _ethtool(interface, struct.pack("II", _GSTATS, 0), room * 8)
    except OSError:
        return {}
    (count,) = struct.unpack_from("I", names, 8)
    if (count,) != struct.unpack_from("I", values, 4):
        return {}
    listed = struct.unpack_from(f"{_NAME_BYTES}s" * count, names, 12)
    labels = (name.partition(b"\0")[0].decode(errors="replace").strip() for name in listed)
    return dict(zip(labels, struct.unpack_from(f"{count}Q", values, 8)))


def _ethtool(interface: str, head: bytes, room: int) -> array.array[int]:
    buffer = array.array("B", head + bytes(room))
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        fcntl.ioctl(handle, _SIOCETHTOOL, struct.pack("16sP16x", os.fsencode(interface), buffer.buffer_info()[0]))
    return buffer


def _drift_samples() -> Iterator[Sample]:
    with locked("rails"):
        stored = load_state(POLICY)
        changes = differences(Policy.from_json(stored)) if stored else []
    if stored:
        yield Sample("rdma_qos_drift", "Settings of the rails that differ from the policy.", {}, len(changes))
    for change in changes:
        labels = {"setting": change.what, "found": change.found, "wanted": change.wanted}
        yield Sample("rdma_qos_drift_info", "A setting that differs from the policy.", labels, 1)


@dataclass(frozen=True)
class Jobs:
    """Holds the Slurm jobs on this node: each one's owner, and each process's job."""

    # By job id. Before a job's first task starts, nothing shows whose it is.
    owners: dict[str, int | None]
    of_process: dict[int, str]


def read_jobs() -> Jobs:
    """Find the jobs and their processes below each slurmstepd: a thousand nodes must not ask the controller."""
    processes = [it for pid in os.listdir("/proc") if pid.isdigit() and (it := read_process(int(pid)))]
    children: dict[int, list[int]] = {}
    for process in processes:
        children.setdefault(process.parent, []).append(process.pid)
    jobs = Jobs({}, {})
    for process in processes:
        if process.name == "slurmstepd" and (step := step_of(process.pid)):
            job, below = step[0], children.pop(process.pid, [])
            # The extern step holds only root's `sleep`, and another step may run a prolog as root.
            users = [jobs.owners.get(job), *(map(real_user, below) if step[1] != "extern" else [])]
            jobs.owners[job] = max((user for user in users if user is not None), default=None)
            for pid in below:
                below += children.pop(pid, [])
            jobs.of_process.update(dict.fromkeys(below, job))
    return jobs


class JobSeries:
    """Takes the jobs' figures from a socket, so that no user writes a file. The kernel says who is connected."""

    def __init__(self, path: str, read_jobs: Callable[[], Jobs]) -> None:
        self._read_jobs = read_jobs
        self._senders: dict[str, _Sender] = {}
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with contextlib.suppress(FileNotFoundError):
            os.unlink(path)
        self._listener.bind(path)
        os.chmod(path, 0o666)
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)

    def samples(self) -> Iterator[Sample]:
        """Yield a sample for each job on this node, and the figures that it last sent."""
        jobs = self._read_jobs()
        # First too, so that a job's next supervisor finds the place free.
        self._receive(jobs)
        self._accept(jobs)
        self._receive(jobs)
        for job, owner in jobs.owners.items():
            labels = {"slurm_job": job, "user": None if owner is None else _user_name(owner)}
            yield Sample("rdma_node_job", "A Slurm job that has a step on this node.", labels, 1)
            if job in self._senders and (values := self._senders[job].values):
                labels["name"] = values.get("name")
                yield Sample("rdma_job_info", "A running job.", {**labels, **{it: values.get(it) for it in TEXTS}}, 1)
                yield from (Sample(f"rdma_job_{it}", FIGURES[it], labels, values[it]) for it in FIGURES if it in values)

    def _receive(self, jobs: Jobs) -> None:
        for job, sender in list(self._senders.items()):
            if job not in jobs.owners or not sender.receive():
                self._senders.pop(job).connection.close()

    def _accept(self, jobs: Jobs) -> None:
        """Accept one sender for each job: the first of the job's own processes to connect."""
        deadline = time.monotonic() + _ACCEPTING_S
        with contextlib.suppress(BlockingIOError):
            while time.monotonic() < deadline:
                connection, _ = self._listener.accept()
                pid, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
                job = jobs.of_process.get(pid)
                if job and job not in self._senders and jobs.owners[job] == user:
                    self._senders[job] = _Sender(connection)
                else:
                    connection.close()


@dataclass
class _Sender:
    """Holds one job's connection, and the values that it last sent."""

    connection: socket.socket
    values: dict[str, Any] = field(default_factory=dict)

    def receive(self) -> bool:
        """Keep the values of the newest message, and say whether the sender is still there."""
        message = None
        try:
            for _ in range(_MOST_MESSAGES):
                if not (message := self.connection.recv(LONGEST_MESSAGE, socket.MSG_DONTWAIT)):
                    return False
        except BlockingIOError:
            pass
        except OSError:
            return False
        if message:
            self.values = parse_message(message)
        return True


def parse_message(message: bytes) -> dict[str, Any]:
    """Return the known texts and figures of a job's message. Anyone may send one, so all else is dropped."""
    try:
        values = json.loads(message, parse_int=float)
    except (ValueError, RecursionError):
        return {}
    if not isinstance(values, dict):
        return {}
    texts = {key: values[key][:LONGEST_TEXT] for key in TEXTS if isinstance(values.get(key), str)}
    return {
        **texts,
        **{key: values[key] for key in FIGURES if type(values.get(key)) is float and abs(values[key]) < 1e300},
    }


@functools.lru_cache(maxsize=4096)
def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]))
