"""Lines in NCCL's formats, and a program that writes them where NCCL would."""

from support.launcher import python

RETRIES_USED_UP = "NCCL WARN NET/IB: Got completion from peer 10.0.0.2<4> with status=12 opcode=0 len=0 vendor err 129"


def rank_log(network, nodes=2, suffix=""):
    lines = [
        "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_1:1/IB [RO]; OOB eth0:10.0.0.1<0>",
        f"Using network {network}",
        f"comm 0x5 rank 1 nRanks 2 nNodes {nodes} localRanks 1 localRank 0 MNNVL 0",
        *[f"Channel 00/0 : 1[0] -> 0[0] [send] via NET/{network}/1{suffix}"] * (nodes > 1),
    ]
    return [f"host:7:8 [0] NCCL INFO {line}" for line in lines]


def logging_program(lines, then=""):
    code = "import os, sys, time\n"
    code += "file = os.environ['NCCL_DEBUG_FILE'].replace('%h', 'host').replace('%p', str(os.getpid()))\n"
    return python(f"{code}print(*sys.argv[1:], sep='\\n', file=open(file, 'w'), flush=True)\n{then}", *lines)
