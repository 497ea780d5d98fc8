"""Every cause of a failure: what it means, who must act, and what recovery does about it."""

from __future__ import annotations

from dataclasses import dataclass

# Who must act.
NODE, JOB, SITE = "node", "job", "site"

MEMLOCK_FIX = "Set LimitMEMLOCK=infinity for slurmd, and PropagateResourceLimitsExcept=MEMLOCK in slurm.conf."


@dataclass(frozen=True)
class Cause:
    """One cause. Where the kit sees it for itself, it words the reason and the fix for that case."""

    says: str = ""
    fix: str = ""
    blame: str | None = None
    # Whether another attempt may fare better: without the node, if one is blamed.
    retry: bool = False
    # It fails RDMA traffic, so TCP is a way around it.
    of_rdma: bool = False


# By the id that run.json and `diagnose` show.
CAUSES: dict[str, Cause] = {}


def _cause(
    name: str, says: str = "", fix: str = "", blame: str | None = None, retry: bool = False, of_rdma: bool = False
) -> str:
    CAUSES[name] = Cause(says, fix, blame, retry, of_rdma)
    return name


# Only the kit itself sees these.
PROGRAM_ERROR = _cause("program-error")
START_FAILED = _cause("start-failed")
KILLED = _cause("killed", retry=True)
STALLED = _cause("stalled", retry=True)
RAY_DIED = _cause("ray-died", retry=True)
RAY_WORKERS_DIE = _cause("ray-workers-die")
DISK_FULL = _cause("disk-full")
BAD_CONFIG = _cause("bad-config")
MISSING_FILE = _cause("missing-file")
SHARED_CHECKPOINTS = _cause("shared-checkpoints")
RDMA_UNPROVEN = _cause("rdma-unproven")
UNKNOWN = _cause("unknown")

# Logs can show these.
SOCKET_FALLBACK = _cause(
    "socket-fallback",
    "The job's nodes talk over TCP sockets, not RDMA.",
    "Unset NCCL_IB_DISABLE and NCCL_NET=Socket, and take NCCL_IB_HCA from the node (`rdma-launch probe`). "
    "On EFA, put the OFI plug-in on the library path. `rdma: require` or NCCL_NET=IB makes a fallback an error.",
    JOB,
)
RDMA_USERSPACE_MISSING = _cause(
    "rdma-userspace-missing",
    "The job's environment lacks libibverbs, its provider or /dev/infiniband, so NCCL cannot use RDMA.",
    "Install rdma-core and its providers in the image, and pass /dev/infiniband into the container.",
    JOB,
)
MEMLOCK_LIMIT = _cause(
    "memlock-limit",
    "The limit on locked memory is too low for RDMA's buffers.",
    f"{MEMLOCK_FIX} `srun bash -c 'ulimit -l'` must say unlimited.",
    SITE,
    retry=True,
    of_rdma=True,
)
WRONG_HCA_SELECTED = _cause(
    "wrong-hca-selected",
    "NCCL took an adapter outside the compute fabric: it lists both InfiniBand and RoCE ports.",
    "List the compute adapters exactly, as in NCCL_IB_HCA==mlx5_0,mlx5_1. A `^` or `=` goes once, at the front.",
    JOB,
    retry=True,
    of_rdma=True,
)
FABRIC_LOSS_OR_ROUTING = _cause(
    "fabric-loss-or-routing",
    "RDMA packets do not arrive: the rails are not routed to each other, or the fabric drops them under load.",
    "Check the routes between rails (or set NCCL_CROSS_NIC=0), PFC, ECN and the traffic class; "
    "`rdma-launch fabric test` finds the link. A higher NCCL_IB_TIMEOUT rides out short losses.",
    SITE,
    retry=True,
    of_rdma=True,
)
WRONG_GID_INDEX = _cause(
    "wrong-gid-index",
    "RoCE uses a GID that is link-local, RoCE v1 or empty, and so is not routed.",
    "Unset NCCL_IB_GID_INDEX on NCCL 2.21 and later. Before that, give the RoCE v2 entry of the rail's address, "
    "which `rdma-launch probe` shows.",
    JOB,
    retry=True,
    of_rdma=True,
)
LINK_DOWN = _cause(
    "link-down",
    "An adapter's port went down.",
    "Check that port's cable, transceiver and counters. If several nodes show it, check their switch.",
    NODE,
    retry=True,
    of_rdma=True,
)
PCIE_ACS_IOMMU = _cause(
    "pcie-acs-iommu",
    "PCIe ACS or the IOMMU blocks transfers between an adapter and a GPU.",
    "On bare metal, turn PCIe ACS off and set the IOMMU to pass-through. NCCL_NET_GDR_LEVEL=LOC confirms it, "
    "at a cost in speed.",
    NODE,
    retry=True,
    of_rdma=True,
)
GPUDIRECT_DISABLED = _cause(
    "gpudirect-disabled",
    "RDMA works, but is copied through host memory: GPUDirect is off.",
    "Load nvidia-peermem at boot, or use DMA-BUF with the open GPU modules, and an NCCL that recognises them.",
    NODE,
)
WRONG_SOCKET_INTERFACE = _cause(
    "wrong-socket-interface",
    "NCCL sets its connections up on an interface that other nodes cannot reach, or finds none.",
    "Set NCCL_SOCKET_IFNAME, on each node, to the interface that reaches the head.",
    JOB,
)
GLOO_INTERFACE = _cause(
    "gloo-interface",
    "Gloo offers an address that other nodes cannot reach, or was given an interface that is not there.",
    "Set GLOO_SOCKET_IFNAME to the interface that reaches the head, and keep the host's name off loopback in "
    "/etc/hosts.",
    JOB,
)
SHM_TOO_SMALL = _cause(
    "shm-too-small",
    "/dev/shm is too small, or full.",
    "Share the host's /dev/shm with the container or enlarge it, and remove stale segments from it.",
    JOB,
)
RAY_HEAD_UNREACHABLE = _cause(
    "ray-head-unreachable",
    "A worker or the driver could not reach Ray's head.",
    "Start workers only once the head answers, give them an address that they can route to, and open Ray's ports.",
    JOB,
    retry=True,
)
PORT_IN_USE = _cause(
    "port-in-use",
    "Two components, or two jobs, want one port.",
    "Give each component a fixed range of its own for each job, below the ephemeral ports. "
    "Look for processes that an earlier job left behind.",
    JOB,
    retry=True,
)
RAY_VERSION_MISMATCH = _cause(
    "ray-version-mismatch",
    "The head, the workers and the driver differ in their version of Ray or Python.",
    "Use one environment for all of them, and never attach to a cluster that is left over.",
    JOB,
)
SOCKET_PATH_TOO_LONG = _cause(
    "socket-path-too-long",
    "Ray's temporary folder makes a socket's path longer than 107 bytes.",
    "Give --temp-dir or RAY_TMPDIR a short folder on the node's own disk, one for each job.",
    JOB,
)
RAY_TOO_FEW_GPUS = _cause(
    "ray-too-few-gpus",
    "Ray has fewer GPUs than the job asks for.",
    "Set RAY_ADDRESS, so that the driver starts no cluster of its own. Take the counts of nodes and GPUs from the "
    "allocation, and wait until all have joined.",
    JOB,
)
RAY_CPU_OVERCOMMIT = _cause(
    "ray-cpu-overcommit",
    "Ray's workers do not come up, as when it starts one for each core of the machine and Slurm granted a few.",
    "Pass the allocation's CPU count to `ray start --num-cpus` or `ray.init(num_cpus=...)`.",
    JOB,
    retry=True,
)
VISIBLE_DEVICES_CONFLICT = _cause(
    "visible-devices-conflict",
    "Slurm exports ROCR_VISIBLE_DEVICES beside CUDA_VISIBLE_DEVICES, and VERL or Ray refuses to start.",
    "Unset ROCR_VISIBLE_DEVICES inside each step. Flags=nvidia_gpu_env in gres.conf removes it for everyone.",
    JOB,
)
DUPLICATE_GPU = _cause(
    "duplicate-gpu",
    "Two ranks of one communicator are on the same GPU.",
    "Ask for one rank for each GPU, and do not initialise CUDA before Ray or the launcher assigns the devices.",
    JOB,
)
FILE_OR_THREAD_LIMIT = _cause(
    "file-or-thread-limit",
    "The limit on open files or on processes was reached.",
    "Raise the soft limits (`ulimit -n`, `ulimit -u`) to the hard ones, and cap Ray's CPUs and OMP_NUM_THREADS.",
    JOB,
)
HOST_OOM = _cause(
    "host-oom",
    "The node's memory, or the job's share of it, ran out.",
    "Ask for more memory, offload less, or shrink Ray's object store and the peak at a checkpoint.",
    JOB,
)
CUDA_OOM = _cause(
    "cuda-oom",
    "A GPU's memory ran out.",
    "Lower rollout.gpu_memory_utilization, the micro batch or the token budget, or shard the model further.",
    JOB,
)
GPU_HARDWARE_FAULT = _cause(
    "gpu-hardware-fault",
    "A GPU failed.",
    "Drain the node, then reset or replace the GPU; `nvidia-smi -q` and dmesg show more. Resume elsewhere.",
    NODE,
    retry=True,
)
FABRIC_MANAGER_DOWN = _cause(
    "fabric-manager-down",
    "Fabric Manager is stopped, does not match the driver, or was restarted without a reset of the GPUs.",
    "Start nvidia-fabricmanager, at the driver's version; then reset the GPUs or reboot.",
    NODE,
    retry=True,
)
NODE_FAILURE = _cause(
    "node-failure",
    "A node crashed or fell silent.",
    "Check the node and its network link, and resume without it.",
    NODE,
    retry=True,
)
ENDED_BY_SLURM = _cause(
    "slurm-ended-job",
    "Slurm ended the job: it was preempted or requeued.",
    "Save checkpoints and resume; with `retries`, the kit does both. Or ask for more time.",
    JOB,
    retry=True,
)
UNKNOWN_CONFIG_KEY = _cause(
    "unknown-config-key",
    "An override names a key that this version of VERL lacks.",
    "Remove or rename it: `rdma-launch check` suggests the nearest key. A leading `+` only hides a stale one.",
    JOB,
)
BATCH_NOT_DIVISIBLE = _cause(
    "batch-not-divisible",
    "A batch size does not divide across the GPUs.",
    "Choose batch, mini batch and micro batch sizes that divide: `rdma-launch check` tests them before the queue.",
    JOB,
)
RANK_DESYNC = _cause(
    "rank-desync",
    "The ranks wait in different collectives.",
    "Make every rank take the same steps, with the same number of micro batches. torch's flight recorder "
    "(TORCH_NCCL_TRACE_BUFFER_SIZE=2000, TORCH_NCCL_DUMP_ON_TIMEOUT=1) shows where they part.",
    JOB,
)
