"""Pieces of job logs, in the formats of NCCL, Ray, torch, Slurm and VERL. Node n is `node-n`, at 10.7.0.n."""

import io

from rdma_launch.diagnose.ranking import diagnose
from rdma_launch.diagnose.reading import Log
from support.places import ROOT

LOGS = ROOT / "tests/diagnose/logs"
IB = "[0]mlx5_0:1/IB [1]mlx5_1:1/IB"
ROCE = "[0]mlx5_0:1/RoCE [1]mlx5_1:1/RoCE"
MIXED = "[0]mlx5_0:1/IB [1]mlx5_1:1/RoCE"
FINISHED = "(TaskRunner pid=5) \"Final validation metrics: {'val-core/reward/mean@1': 0.8}\""
ACTOR_DIED = (
    "ray.exceptions.ActorDiedError: The actor died unexpectedly before finishing this task.\n"
    "Worker exit type: SYSTEM_ERROR. There are some potential root causes. (1) The process is killed by SIGKILL by "
    "OOM killer due to high memory usage. (2) ray stop --force is called."
)


def text_of(*parts):
    return "".join(text_of(*part) if isinstance(part, (list, tuple)) else f"{part}\n" for part in parts)


def findings(*logs):
    data = [log if isinstance(log, bytes) else text_of(log).encode() for log in logs]
    return diagnose(Log(f"log{index}", io.BytesIO(it)) for index, it in enumerate(data))


def verdict(*logs):
    found = findings(*logs)
    return " ".join([found[0].id, *found[0].blamed]) if found else "healthy"


def header(nodes):
    return f"SLURM_JOB_NODELIST=node-[1-{nodes}] SLURM_NNODES={nodes}"


def ray(node, text, repeats=0, actor="WorkerDict"):
    address = f", ip=10.7.0.{node}" * (node != 1)
    suffix = f"\x1b[32m [repeated {repeats}x across cluster]\x1b[0m" * bool(repeats)
    return f"\x1b[36m({actor} pid=70{node}{address})\x1b[0m {text}{suffix}"


def info(node, text):
    return f"node-{node}:70{node}:900 [0] NCCL INFO {text}"


def warn(node, text, file="transport/net_ib.cc"):
    return f"node-{node}:70{node}:900 [0] {file}:77 NCCL WARN {text}"


def unprefixed(_node, text):
    return text


def nccl_start(nodes=3, adapters=IB, direct="/GDRDMA", interface="eno1", by=ray):
    """With `adapters` None, it ends up on sockets."""
    network = "IB" if adapters else "Socket"
    lines = []
    for node in range(1, nodes + 1):
        address = f"{interface}:10.7.0.{node}<0>"
        said = [
            f"Bootstrap: Using {address}",
            "NET/Plugin: Could not find: libnccl-net.so",
            f"NET/IB : Using {adapters} [RO]; OOB {address}" if adapters else "NET/IB : No device found.",
            f"Using network {network}",
            f"comm 0x5a rank {8 * node - 8} nRanks {8 * nodes} nNodes {nodes} localRanks 8 localRank 0 MNNVL 0",
            *[f"Channel 00/0 : 0[0] -> 8[0] [receive] via NET/{network}/0{direct * bool(adapters)}"] * (nodes > 1),
        ]
        lines += [by(node, info(node, it)) for it in said]
    return lines


def ray_start(nodes=3):
    names = ["HEAD", *(f"WORKER {number}" for number in range(1, nodes))]
    return [
        (
            f"Starting {name} at node-{node}",
            f"10:00:0{node},1\tINFO scripts.py:9 -- \x1b[37mLocal node IP\x1b[0m: \x1b[1m10.7.0.{node}\x1b[0m",
            f"2026-01-05 10:00:0{node},2\tSUCC scripts.py:1008 -- Ray runtime started.",
        )
        for node, name in enumerate(names, 1)
    ]


def steps(first=1, last=4):
    return [
        ray(1, f"step:{n} - actor/pg_loss:0.0{n} - timing_s/step:9.1", actor="TaskRunner") for n in range(first, last)
    ]


def completion(node, peer, status=12, gids=""):
    return warn(node, f"NET/IB: Got completion from peer 10.7.0.{peer}<4101> with status={status} opcode=0 len=0{gids}")


def watchdog(rank, operation="ALLREDUCE", size=1, number=77, group="", at="10:20:00"):
    work = f"WorkNCCL(SeqNum={number}, OpType={operation}, NumelIn={size}, NumelOut={size}, Timeout(ms)=600000)"
    said = f"[{group}Rank {rank}] Watchdog caught collective operation timeout: {work} ran for 600011 milliseconds"
    return f"[rank{rank}]:[E105 {at}.123456789 ProcessGroupNCCL.cpp:629] {said}"


def marked_dead(node):
    where = f"address: 10.7.0.{node} and node name: 10.7.0.{node}"
    return f"(raylet) The node with node id: 5f and {where} has been marked dead because the detector has missed"


def cancelled(why="", at="11:00:00"):
    return f"slurmstepd: error: *** JOB 9 ON node-1 CANCELLED AT 2026-01-05T{at}{why and f' DUE TO {why}'} ***"


def exited(node=1):
    return f"srun: error: node-{node}: task {node - 1}: Exited with exit code 1"


def raised(error, node=None):
    """As the driver prints it."""
    task = "ray.exceptions.RayTaskError(RuntimeError): ray::{}.run() (pid=7, ip=10.7.0.{}, actor_id=ab01)"
    where = [task.format("TaskRunner", 1), task.format("WorkerDict", node)] if node else []
    return ["Error executing job with overrides: []", "Traceback (most recent call last):", *where, error, exited()]
