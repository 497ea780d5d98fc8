"""What one process's NCCL log says about the network that it uses."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from rdma_launch.fabric.choices import REPLACED, Wishes, replacements
from rdma_launch.fabric.settings import Setting, Settings
from rdma_launch.findings import Finding
from rdma_launch.protocol import RankSummary
from rdma_launch.site_file import Site

_SUBSYSTEMS = ("INIT", "NET", "ENV")
_VERBOSE = ("INFO", "TRACE")

_THREAD = re.compile(r":[0-9]+:([0-9]+) \[")
_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_COMMUNICATOR = re.compile(r"NCCL INFO comm \S+ rank ([0-9]{1,9}) nRanks [0-9]+ nNodes ([0-9]{1,9})")
_CHANNEL = re.compile(r"NCCL INFO Channel .* via NET/([^/]+)/([0-9]{1,9})(\S*)")
_DEVICES = re.compile(r"NCCL INFO NET/IB ?: Using (.*)")
# One port, or from NCCL 2.21 several that were merged: [0]={[0] mlx5_0:1/RoCE, [1] mlx5_1:1/RoCE}
_DEVICE = re.compile(r"\[([0-9]{1,9})\](=\{[^}]*\}|[\w.+-]+:[0-9]+)")
_MERGED = re.compile(r"Made virtual device \[([0-9]{1,9})\] name=(\S+)")
# ConnectX-8's direct path to the GPU is the same port under another name.
_DIRECT = re.compile(r"_dma(?=:|$)")
_PROVIDER = re.compile(r"NET/OFI Selected [Pp]rovider is ([\w;]+)")
_RDMA_PROVIDERS = ("efa", "cxi", "verbs")


def logging_settings(folder: Path, inherited: Mapping[str, str]) -> Settings:
    """Give each process a log file, which keeps the proof off the console. It holds all that was asked for before."""
    level = inherited["NCCL_DEBUG"] if inherited.get("NCCL_DEBUG", "").upper() in _VERBOSE else "INFO"
    listed = inherited.get("NCCL_DEBUG_SUBSYS", "").upper()
    names = [name for name in listed.removeprefix("^").split(",") if name]
    if listed.startswith("^"):
        hidden = [name for name in names if name not in (*_SUBSYSTEMS, "ALL")]
        subsystems = f"^{','.join(hidden)}" if hidden else "ALL"
    else:
        subsystems = "ALL" if "ALL" in names else ",".join(dict.fromkeys([*names, *_SUBSYSTEMS]))
    why = "the proof of RDMA needs NCCL's log, which goes to `logs --nccl`; its warnings still reach the console"
    return {
        "NCCL_DEBUG": Setting(level, why, harmless=True),
        "NCCL_DEBUG_SUBSYS": Setting(subsystems, "the proof of RDMA needs these too", harmless=True),
        "NCCL_DEBUG_FILE": Setting(f"{folder}/%h.%p.log", why),
    }


def logging_findings(settings: Settings, wishes: Wishes) -> list[Finding]:
    """Say what these settings change of an inherited choice, in words that are the same on every node."""
    changed = dict(settings)
    file = changed.pop("NCCL_DEBUG_FILE", None)
    if file and wishes.inherited.get("NCCL_DEBUG_FILE"):
        changed["NCCL_DEBUG_FILE"] = replace(file, value="the kit's own file")
    findings = list(replacements(changed, Site(), replace(wishes, flaws={})))
    level = wishes.inherited.get("NCCL_DEBUG", "")
    if file and "NCCL_DEBUG" in settings and level.upper() in _VERBOSE and "NCCL_DEBUG_FILE" not in changed:
        message = f"NCCL_DEBUG={level} from {wishes.origin('NCCL_DEBUG')} fills `logs --nccl`, and not the console."
        findings.append(Finding(message, "For the console, put it in the job's `env`.", id=REPLACED, severity="info"))
    return findings


def shows_network(env: Mapping[str, str]) -> bool:
    """Say whether NCCL, so set up, writes what we need, to a file for each process."""
    listed = env.get("NCCL_DEBUG_SUBSYS", "INIT").upper()
    has_init = bool({"INIT", "ALL"} & set(listed.removeprefix("^").split(","))) != listed.startswith("^")
    return env.get("NCCL_DEBUG", "").upper() in _VERBOSE and has_init and "%p" in env.get("NCCL_DEBUG_FILE", "")


class RankLog:
    """Gathers, from one process's NCCL log, the networks and ports that it uses."""

    def __init__(self) -> None:
        self._rank: int | None = None
        self._nodes: int | None = None
        # Each communicator picks its own network, and is set up by one thread.
        self._network_of_thread: dict[str, str] = {}
        self._network: str | None = None
        self._spanning: set[str] = set()
        self._channels: set[tuple[str, int, bool]] = set()
        self._ports: dict[int, list[str]] = {}
        self._provider: str | None = None
        self._multi_node_nvlink = False

    def read(self, line: str) -> None:
        """Take in one line of the log."""
        thread = found[1] if (found := _THREAD.search(line)) else ""
        if found := _NETWORK.search(line):
            self._network = self._network_of_thread[thread] = found[1].strip()
        elif found := _COMMUNICATOR.search(line):
            self._rank = int(found[1]) if self._rank is None else self._rank
            self._nodes = max(int(found[2]), self._nodes or 0)
            # NCCL counts the hosts of one NVLink domain as a single node.
            self._multi_node_nvlink |= " MNNVL 1" in line
            if int(found[2]) > 1 and (network := self._network_of_thread.get(thread, self._network)):
                self._spanning.add(network)
        elif found := _CHANNEL.search(line):
            self._channels.add((found[1], int(found[2]), "/GDRDMA" in found[3]))
        elif found := _DEVICES.search(line):
            for index, ports in _DEVICE.findall(found[1].partition("; OOB")[0]):
                self._ports[int(index)] = re.findall(r"[\w.+-]+:[0-9]+", ports)
        elif found := _MERGED.search(line):
            if "+" in found[2]:
                self._ports[int(found[1])] = found[2].split("+")
        elif found := _PROVIDER.search(line):
            self._provider = found[1]

    def summary(self) -> RankSummary | None:
        """Sum up the log so far. `transport` is how it reaches other nodes: rdma, tcp, unknown, or none as yet."""
        if self._network is None and not self._channels:
            return None
        # Before 2.19 or so, NCCL does not say how many nodes it counts; a network channel then stands for several.
        channels = self._channels if self._nodes != 1 else set()
        networks = self._spanning | {network for network, _, _ in channels}
        kinds = {self._kind(network) for network in networks}
        over_rdma = [(index, direct) for network, index, direct in channels if self._kind(network) == "rdma"]
        summary: RankSummary = {
            "rank": self._rank,
            "nodes": self._nodes,
            "networks": sorted(networks or [self._network or ""]),
            "transport": next((kind for kind in ("tcp", "unknown", "rdma") if kind in kinds), "none"),
            "hcas": sorted({_DIRECT.sub("", it) for index, _ in over_rdma for it in self._ports.get(index, [])}),
            "gpudirect": any(direct for _, direct in over_rdma) if over_rdma else None,
        }
        if self._multi_node_nvlink:
            summary["nvlink_between_nodes"] = True
        return summary

    def _kind(self, network: str) -> str:
        name = network.lower()
        if "socket" in name or "tcp" in name:
            return "tcp"
        if re.match(r"g?ib($|ext)|spcx|nccl rdma", name):
            return "rdma"
        if self._provider and re.search("libfabric|ofi", name):
            if self._provider.startswith(("tcp", "sockets")):
                return "tcp"
            return "rdma" if self._provider.startswith(_RDMA_PROVIDERS) else "unknown"
        return "unknown"
