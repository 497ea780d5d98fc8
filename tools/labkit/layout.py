"""A lab's nodes, addresses and configuration files."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from labkit.slurm_release import plugin_folder

LOGIN = "login"
# Every node has eth0 and eth1 on these networks. Host names resolve to the first.
NETWORKS = ("10.77", "10.78")
NODE_DISK = "/run/scratch"


@dataclass(frozen=True)
class Layout:
    folder: Path
    nodes: int = 2
    gpus: int = 2
    hcas: int = 0
    cpus: int = 8
    memory_mib: int = 16384
    # With more than one, gres.conf says which cores each GPU is near.
    sockets: int = 1
    # Where another release of Slurm lies, unless this machine's own is used.
    slurm_root: str = ""

    @classmethod
    def load(cls, folder: Path) -> Layout:
        return cls(folder, **json.loads((folder / "lab.json").read_text()))

    @property
    def node_names(self) -> list[str]:
        return [f"n{number}" for number in range(1, self.nodes + 1)]

    @property
    def slurm_conf(self) -> Path:
        return self.folder / "slurm.conf"

    @property
    def munge_socket(self) -> Path:
        return self.folder / "munge.socket"

    @property
    def verbs_library(self) -> Path:
        return self.folder / "stand-in-verbs.so"

    def address(self, host: str, network: int = 0) -> str:
        number = 1 if host == LOGIN else int(host[1:]) + 10
        return f"{NETWORKS[network]}.{number // 256}.{number % 256}"

    def write(self) -> None:
        hosts = [f"{self.address(host)} {host}" for host in [LOGIN, *self.node_names]]
        exports = [f"SLURM_TMPDIR={NODE_DISK}", *[f"NCCL_IBVERBS_LIB={self.verbs_library}"] * bool(self.hcas)]
        files = {
            "lab.json": json.dumps({key: value for key, value in asdict(self).items() if key != "folder"}),
            "hosts": "\n".join(["127.0.0.1 localhost", *hosts]),
            # No name is ever looked up in DNS.
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files",
            "slurm.conf": self._slurm_conf(),
            "gres.conf": "\n".join(map(self._gres_line, range(self.gpus))),
            # Named, so that slurmd does not look for this machine's cgroups. Nothing uses it.
            "cgroup.conf": "CgroupPlugin=cgroup/v1",
            "task-prolog": "\n".join(["#!/bin/sh", *(f"echo export {it}" for it in exports)]),
        }
        for name, text in files.items():
            (self.folder / name).write_text(text + "\n")
        (self.folder / "task-prolog").chmod(0o755)
        for name in ("state", "log", *(f"spool/{node}" for node in self.node_names)):
            (self.folder / name).mkdir(parents=True)

    def _gres_line(self, gpu: int) -> str:
        each = self.cpus // self.sockets
        first = gpu * self.sockets // self.gpus * each
        cores = f" Cores={first}-{first + each - 1}" if self.sockets > 1 else ""
        return f"Name=gpu File=/dev/nvidia{gpu}{cores}"

    def _slurm_conf(self) -> str:
        sockets = f" Sockets={self.sockets} CoresPerSocket={self.cpus // self.sockets}" if self.sockets > 1 else ""
        gres = f" Gres=gpu:{self.gpus}" if self.gpus else ""
        plugins = f"PluginDir={plugin_folder(Path(self.slurm_root))}\n" if self.slurm_root else ""
        return f"""\
{plugins}ClusterName=lab
SlurmctldHost={LOGIN}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={self.munge_socket},cred_expire=10
StateSaveLocation={self.folder}/state
SlurmdSpoolDir={self.folder}/spool/%n
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
SlurmctldLogFile={self.folder}/log/slurmctld.log
SlurmdLogFile={self.folder}/log/slurmd-%n.log
MailProg=/bin/true
MpiDefault=none
# The weakest tracking there is, so that a process which the kit leaves behind is seen.
ProctrackType=proctrack/pgid
TaskPlugin=task/none
TaskProlog={self.folder}/task-prolog
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1
EnforcePartLimits=ALL
# The nodes claim more CPUs and memory than this machine has.
SlurmdParameters=config_overrides
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
GresTypes=gpu
NodeName=n[1-{self.nodes}] CPUs={self.cpus}{sockets} RealMemory={self.memory_mib}{gres}
PartitionName=lab Nodes=ALL Default=YES MaxTime=2-0 State=UP
PartitionName=lenient Nodes=ALL GraceTime=120 MaxTime=2-0 State=UP
PartitionName=urgent Nodes=ALL PriorityTier=2 MaxTime=2-0 State=UP"""
