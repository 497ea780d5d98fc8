"""A sign is one kind of log line. Here are those that name no cause, but say what job it was and how it went."""

from __future__ import annotations

import functools
import re


class LogPattern:
    def __init__(self, pattern: str, beside: str = "", unless: str = "") -> None:
        """Case does not matter. `beside` must be on the same line, and `unless` must not."""
        self.pattern, self._beside, self._unless = pattern, beside, unless

    @functools.cached_property
    def phrase(self) -> bytes:
        """The longest plain text that every match holds. Below 15 characters, it costs a pass over the log."""
        text = re.sub(r"\\(\W)", lambda found: chr(0x100 + ord(found[1])), self.pattern)
        text = re.sub(r"\\\w|\[\^?\]?[^]]*\]|[.^$]", "\0", text)
        while "(" in text:
            text = re.sub(r"\([^()]*\)", "\0", text)
        assert "|" not in text, f"make a sign of each alternative in {self.pattern}"
        longest = max(re.sub(r".(?:[?*+]|\{[0-9,]+\})\??", "\0", text).split("\0"), key=len)
        return bytes(ord(letter) & 0xFF for letter in longest).lower()

    @functools.cached_property
    def _compiled(self) -> list[re.Pattern[str]]:
        patterns = (self.pattern, self._beside, self._unless or "^(?!)")
        return [re.compile(pattern, re.IGNORECASE | re.ASCII) for pattern in patterns]

    def match(self, line: str) -> re.Match[str] | None:
        pattern, beside, unless = self._compiled
        found = pattern.search(line)
        return found if found and beside.search(line) and not unless.search(line) else None


HOST = r"[a-z0-9][\w.-]*"
ADDRESS = r"[0-9a-f:.]*[0-9a-f]"

# The job's shape.
NODE_COUNTS = (
    LogPattern(r"slurm_job_num_nodes\W{1,3}(?P<nodes>\d{1,6})"),
    LogPattern(r"(?P<by>slurm_|trainer\.|--)nnodes\W{1,3}(?P<nodes>\d{1,6})"),
)
NODE_LISTS = (
    LogPattern(r"slurm_job_nodelist\W{1,3}(?P<hosts>[a-z][][\w.,-]*)"),
    LogPattern(r"slurm_nodelist=\W?(?P<hosts>[a-z][][\w.,-]*)"),
)
COMMUNICATOR = LogPattern(
    r"NCCL INFO comm \S+ rank (?P<rank>\d{1,6}) nRanks (?P<ranks>\d{1,6}) nNodes (?P<nodes>\d{1,6})"
)
CONNECTED = LogPattern(r"rank (?P<rank>\d{1,6}) nranks (?P<ranks>\d{1,6}) .* - Init COMPLETE")
_PLACED = r" comm \S+ rank \d+ nranks (?P<ranks>\d{1,6}) cudaDev (?:\d+ nvmlDev )?(?P<gpu>\d{1,3})"
PLACED = LogPattern("NCCL INFO" + _PLACED), LogPattern(r"ncclCommInitRank\w*" + _PLACED)
GPUS_PER_NODE = LogPattern(r"n_gpus_per_node\W{1,3}(?P<gpus>\d{1,3})")

# Who is who.
BOOTSTRAP = LogPattern(rf"NCCL INFO Bootstrap ?: Using (?:\[\d+\])?(?P<interface>[^ :]+):(?P<address>{ADDRESS})")
STARTING = (
    *(
        LogPattern(rf"Starting {words} (?P<host>{HOST})(?P<head>)")
        for words in ("HEAD at", "Ray head (?:node )?(?:at|on)")
    ),
    *(LogPattern(rf"Starting {words} (?:\d+ )?(?:at|on) (?P<host>{HOST})") for words in ("WORKER", "Ray worker")),
)
LOCAL_ADDRESS = LogPattern(rf"Local node IP:? ?(?P<address>{ADDRESS})")
HEAD_ADDRESS = LogPattern(rf"to existing Ray cluster at address: (?P<address>{HOST}):\d+")
RAISED_ON = LogPattern(rf"\(\) \(pid=\d+, ip=(?P<address>{ADDRESS})")

# The network.
ADAPTERS = LogPattern(rf"NCCL INFO NET/IB ?: Using(?P<adapters>.*); OOB (?P<interface>[^ :]+):(?P<address>{ADDRESS})")
NO_WAY_OUT = r"lo:|docker|br-|virbr|veth|cni|podman|flannel|cali|lx[cd]|vmnet|usb|idrac|ip6tnl|tunl|kube-ipvs"
OLD_BOOTSTRAP = LogPattern(r"INFO NET : Using interface (?P<interface>[^ :]+):")
SOCKET_INTERFACES = LogPattern(r"NCCL INFO NET/Socket : Using")
NO_NETWORK = (LogPattern(r"Failed to initialize any NET plugin"), LogPattern(r"WARN Error: network [\w ]+ not found"))
NETWORK = LogPattern(r"NCCL INFO Using network (?P<network>[\w ]*\w)")
_CHANNEL = r"\[{}\] via NET/(?P<network>[\w ]+)/\d+(?:\(\d+\))?(?P<direct>/GDRDMA)?"
CHANNELS = RECEIVING, SENDING = LogPattern(_CHANNEL.format("receive")), LogPattern(_CHANNEL.format("send"))
DIRECT_ADAPTER = LogPattern(r"GPU Direct RDMA Enabled for ")
FAR_ADAPTER = LogPattern(r"GPU Direct RDMA Disabled for GPU ")
LINK_LOCAL_GID = LogPattern(r"NCCL INFO NET/IB: .* GID \d+ \((?:80FE/|0/0\))")
_COMPLETION = r"Got completion (?:from peer +(?:(?P<peer>[^ <%]+)?\S* )?)?with (?:error |status=(?:\w+\()?)"
_GIDS = r"(?:.*local ?GID (?P<gid>[0-9a-f]*:[\w:.]+)(?:,? remote ?GIDs? ?(?P<peer_gid>[\w:.]+))?)?"
FAILED_TRANSFER = LogPattern(_COMPLETION + r"(?P<status>\d{1,3})" + _GIDS)
FAILED_CONNECTION = LogPattern(r"Call to ibv_modify_qp failed(?P<why>[^,]*)" + _GIDS, unless="retrying")

# Old NCCL gives the reason on a line of its own.
SHM_NOT_OPENED = LogPattern(r"Call to shm_open failed", unless="No space left")
# An assertion with no message: only its source, in the traceback, says what failed.
BATCH_ASSERTIONS = tuple(
    LogPattern(rf"{size}_batch_size % .*== 0", beside=r"\bassert\b", unless="│") for size in ("mini", "train")
)

# How it went.
RAY_IS_UP = NODE_IS_UP, DRIVER_IS_IN = LogPattern(r"Ray runtime started"), LogPattern(r"Connected to Ray cluster")
FINISHED = (
    LogPattern(r"Final validation metrics"),
    LogPattern(r"Training Progress: 100%"),
    LogPattern(r"# Avg bus bandwidth +: "),
    LogPattern(r"Job 'raysubmit_\w+' succeeded"),
    # Transformers, Lightning and Megatron
    LogPattern(r"\{'train_runtime': "),
    LogPattern(r"`Trainer\.fit` stopped: "),
    LogPattern(r"\[after training is done\]"),
)
TIMED_OUT_WORK = LogPattern(
    r"\[(?:PG (?P<group>[^]]*) )?Rank (?P<rank>\d+)\] Watchdog caught collective operation timeout: "
    r"WorkNCCL\(SeqNum=(?P<number>\d+), OpType=(?P<operation>\w+)(?:, NumelIn=(?P<size>\d+, NumelOut=\d+))?"
)
TIMEOUT = LogPattern(r"Watchdog caught collective operation timeout")
TIMED_OUT_GROUP = LogPattern(
    r"\[PG (?P<group>[^]]*) Rank (?P<rank>\d+)\].* detected by watchdog at work(?: sequence id)?: (?P<number>\d+)"
)
MARKED_DEAD = LogPattern(
    rf"(?:(?:address|ip): (?P<peer>{ADDRESS})(?: and node name: \S+)?)? has been marked dead because"
)
TASK_EXIT = LogPattern(
    rf"srun: error: (?P<host>{HOST}): tasks? (?P<task>\d{{1,6}})\S*: (?:Exited|Abort|Segm|Bus|Killed|Ill)"
)
TORCHRUN_EXIT = LogPattern(rf"  host      : (?P<host>{HOST})")
HYDRA_EXIT = LogPattern(r"Error executing job with overrides")
EXITS = (
    TASK_EXIT,
    TORCHRUN_EXIT,
    HYDRA_EXIT,
    LogPattern(r"failed \(exitcode: "),
    LogPattern(r"Job entrypoint command failed with exit code"),
    LogPattern(r"DUE TO TASK FAILURE"),
    LogPattern(r"slurm_script: line \d+: +\d+ (?:Killed|Aborted|Illegal)"),
)
CANCELLED = LogPattern(r"\*\*\* (?:(?P<job>JOB)|STEP) .* CANCELLED AT ")
TIME_LIMIT = LogPattern(r"DUE TO TIME LIMIT")
MADE_WAY = (LogPattern(r"DUE TO PREEMPTION"), LogPattern(r"DUE TO JOB REQUEUE"))
# The host in this line is the batch host, and need not be the one that failed.
LOST_A_NODE = LogPattern(r"DUE TO NODE FAIL(?P<peer>)")
SLURM_ENDINGS = (TIME_LIMIT, *MADE_WAY, LOST_A_NODE)
CRASHES = (
    LogPattern(r"Segmentation fault"),
    LogPattern(r"Bus error", unless="PCIe"),
    LogPattern(r"SIG(?:SEGV|BUS|ILL|FPE) received at time="),
    LogPattern(r"an illegal (?:memory access|instruction) was encountered"),
    LogPattern(r"device-side assert triggered"),
    LogPattern(r": command not found"),
)
_WENT_WRONG = r"NCCL WARN .*(?:fail|error|closed|mismatch|truncated|refused|wrong|timed? ?out)"
_SHRUGGED_OFF = r"open libibverbs|open.device|async|bind|NET/OFI|Plugin|retrying"
_NOTICES = (
    r"NCCL INFO|Warning\b|^\W*(?:raise|except|class|File) |\[[WI][\d ]|\b(?:INFO|DEBUG)\b|ignor|trying\b|retry"
    r"|\[state-dump\]"
    r"|severity=Correct|frame #\d|dlerror|UCX +WARN|busy: '\S*\.nfs|will not be exported|pip's dependency resolver"
    # slurmstepd calls these errors, and goes on.
    r"|going to /tmp instead|TMPDIR|_is_a_lwp|zonesort|Can't propagate RLIMIT"
)
ERRORS = (
    *CRASHES,
    # An exception's last line, or a tool's complaint.
    LogPattern(r"(?:^|[] :)])([\w.]*)Error(?:\(\w+\))?(:\D{0,60}|$)", unless=_NOTICES + r"|srun: |CANCELLED AT"),
    LogPattern(r"(?:^|[] :)])([\w.]*)Exception: (\D{0,60})", unless=_NOTICES),
    LogPattern(r"NCCL WARN (\D{0,40})", beside=_WENT_WRONG, unless=_SHRUGGED_OFF),
    # An error on its way to the caller, which NCCL may not have put into words.
    LogPattern(r"NCCL INFO group\.cc:\d+ -> [1-6]\b"),
    LogPattern(r"srun: error: (Unable to \w+|Task launch for|Application launch failed)"),
    # Ray's own C++ raises no exception.
    LogPattern(r" Check failed: (\D{0,60})", unless=_NOTICES),
    LogPattern(r"terminate called after throwing"),
    LogPattern(r"uncaught exception of type"),
    LogPattern(r"\*\*\* Aborted at \d+ \(unix time\)"),
    LogPattern(r"The raylet exited immediately"),
    LogPattern(r"Raylet is terminated"),
    LogPattern(r"Ray processes died unexpectedly"),
    LogPattern(r"Ray subprocesses exited unexpectedly"),
    LogPattern(r"Could not connect to socket", unless=_NOTICES),
    LogPattern(r"A worker died or was killed while"),
    LogPattern(r"Test (?:NCCL|CUDA) failure common\.cu"),
)
TRACEBACK = LogPattern(r"Traceback \(most recent call last\)")
# Python prints an exception in a destructor or an exit handler, and goes on.
IGNORED = (LogPattern(r"Exception ignored (?:in|on|while)"), LogPattern(r"Error in atexit\._run_exitfuncs"))

CONTEXT = (
    *(*NODE_COUNTS, *NODE_LISTS, COMMUNICATOR, CONNECTED, *PLACED, GPUS_PER_NODE),
    *(BOOTSTRAP, *STARTING, LOCAL_ADDRESS, HEAD_ADDRESS, RAISED_ON),
    *(OLD_BOOTSTRAP, SHM_NOT_OPENED, *BATCH_ASSERTIONS),
    *(ADAPTERS, NETWORK, *CHANNELS, DIRECT_ADAPTER, FAR_ADAPTER, LINK_LOCAL_GID),
    *(SOCKET_INTERFACES, *NO_NETWORK, FAILED_TRANSFER, FAILED_CONNECTION, *SLURM_ENDINGS, TRACEBACK, *IGNORED),
    *(*RAY_IS_UP, *FINISHED, TIMEOUT, TIMED_OUT_WORK, TIMED_OUT_GROUP, MARKED_DEAD, *EXITS, CANCELLED),
)

# Errors that follow most failures, and so explain none.
SYMPTOM = re.compile(
    r"time[d ]*out|connection ?(?:closed|reset|refused|error)|broken ?pipe|recvValue|sendBytes|socket closed"
    r"|nccl\w*error|NCCL (?:error|failure)|communicator was aborted|Last error:|Proxy (?:Service|Call)|Got completion"
    r"|Actor(?:Died|Unavailable)Error|Ray(?:Actor|Task|System)Error|(?:Node|Owner|Raylet)DiedError|WorkerCrashed"
    r"|ChildFailedError|ProcessExited|SignalException|CancelledError|EngineDead|EOFError|\bGCS\b|RpcError"
    r"|DataLoader worker .* (?:killed|exited)|Engine core initialization failed|slurmstepd|\.\.\. \[.*truncated"
    r"|A worker died|Raylet is terminated|raylet exited immediately|Could not connect to socket"
    r"|Ray (?:sub)?processes|NCCL INFO|terminate called after|\*\*\* Aborted at",
    re.IGNORECASE,
)
# Text that a program merely quotes: a shell's trace, a line of source, a model's prompt or answer.
QUOTED = re.compile(
    r"^\++ |^\s*#(?!\d|.*NCCL)|│|\[(?:prompt|response|ground_truth)\]|^\s*(?:raise \w+\(|assert |f[\"'])"
)
ONLY_A_WARNING = re.compile(r"\b(?:WARNING|INFO|DEBUG)\b|[wW]arning\b|\[W[\d ]| W \d+ \d+\]|\bW\d{4} ")
