"""What is known about failures: one entry a cause. The formats are those of NCCL 2.7 to 2.30, Ray 2, torch, Slurm,
vLLM and VERL. Where nothing else decides between two causes, the earlier entry wins."""

from __future__ import annotations

from rdma_launch import causes
from rdma_launch.causes import NODE_FAILURE
from rdma_launch.diagnose.circumstances import (
    a_traceback_follows,
    a_transfer_failed,
    at_start,
    because,
    bootstrap_has_no_way_out,
    bootstrap_spans_networks,
    gid_is_not_routed,
    is_an_error,
    it_gave_up,
    job_failed,
    lacks_gpudirect,
    link_layers_are_mixed,
    nccl_never_connected,
    no_gid_is_shown,
    no_network_was_found,
    not_on_infiniband,
    nothing_ran_yet,
    on_roce,
    on_sockets,
    peer_is_alive,
    ranks_parted,
    rdma_lost_it_too,
    retries_were_used_up,
    several_nodes,
    slurm_lost_a_node,
    status,
    without,
)
from rdma_launch.diagnose.patterns import (
    ADAPTERS,
    BATCH_ASSERTIONS,
    BOOTSTRAP,
    CHANNELS,
    CONTEXT,
    ERRORS,
    FAILED_CONNECTION,
    FAILED_TRANSFER,
    LINK_LOCAL_GID,
    LOST_A_NODE,
    MADE_WAY,
    MARKED_DEAD,
    NETWORK,
    NO_NETWORK,
    NO_WAY_OUT,
    SHM_NOT_OPENED,
    SOCKET_INTERFACES,
    TIME_LIMIT,
    TIMED_OUT_WORK,
    LogPattern,
)
from rdma_launch.diagnose.rule import Clue, Rule, Weight

HARDWARE, ROOT, FOLLOWS, SLURM, SLOW = Weight

_RETRIES_USED_UP = (FAILED_TRANSFER, status(12), peer_is_alive)
_NO_FIRST_CONTACT = (Clue(FAILED_CONNECTION, at_start), Clue(*_RETRIES_USED_UP, at_start))
_PORT_EVENTS = [
    Clue(pattern, beside="async") for pattern in ("event : port error", "event: port error", "local catastrophic error")
]
_BAD_GID = "Invalid argument|No data available|No such device|Cannot assign"
_FOUND_NOTHING = "NCCL was told which network to use, and found no adapter for it."
_MOVES_ON = r"\btrying\b|\bretry|next port|another port|different port\.|instead|falling back|\bRAS\b"
_OF_A_BATCH = r"(?:Error|Exception)\b.*(?:batch|bsz|data size|DataProto|n_samples|td with)"
_ADVICE = r"\b(?:if|to avoid|to prevent|may|might|could) (?:\w+ ){0,4}(?:CUDA )?out.of.memory|retrying"
_CALLS_THAT_PIN = r"ibv_(?:exp_)?(?:reg_|create_(?:cq|qp|srq))|mlx5dv_create_qp|NET/OFI|fi_mr_reg|ulimit -l"
_NONE_COUNTED = r"errors?\W+0\b|\b(?:no|0) uncorrectable"
_NO_VERBS = (
    r"Failed to open libibverbs\.so",
    r"Call to ibv_open_device failed",
    r"NET/IB ?: Unable to open device",
    r"no userspace device-specific driver found",
    r"couldn't load driver '\S*lib(?:mlx5|efa)\b",
    r"couldn't open config directory '\S*libibverbs",
)
_CONNECT_FAILS = (
    r"socketStartConnect\b.*(?:failed|returned|exceeded)",
    r"socketPollConnect\b.*(?:failed|returned|exceeded)",
    r"Net : Connect to \S+ failed",
    r"NCCL WARN Connect to \S+ failed",
    r"Call to connect (?:failed|timeout)",
)

RULES = (
    # RDMA and NCCL
    Rule(
        causes.SOCKET_FALLBACK,
        SLOW,
        (
            *(Clue(it, on_sockets) for it in (NETWORK, SOCKET_INTERFACES, *CHANNELS)),
            Clue(r"NET/OFI Selected provider is (?:tcp|sockets)", several_nodes),
            *(Clue(it, weight=ROOT, says=_FOUND_NOTHING) for it in NO_NETWORK),
        ),
        yields_to=("rdma-userspace-missing",),
        backed_by=(
            LogPattern(r"NCCL_IB_DISABLE set by environment to 1"),
            LogPattern(r"NCCL_NET set by environment to "),
            LogPattern(r"NCCL_IB_HCA set to "),
            LogPattern(r"NET/IB : No device found"),
        ),
    ),
    Rule(
        causes.RDMA_USERSPACE_MISSING,
        SLOW,
        (
            *(Clue(pattern, on_sockets) for pattern in _NO_VERBS),
            *(Clue(pattern, no_network_was_found, weight=ROOT) for pattern in _NO_VERBS),
            Clue(
                r"libibverbs\.so\.1: cannot open shared",
                job_failed,
                beside="ImportError|while loading",
                weight=ROOT,
            ),
        ),
        backed_by=(NETWORK, *NO_NETWORK),
    ),
    Rule(
        causes.MEMLOCK_LIMIT,
        ROOT,
        (
            # Old releases give no reason.
            Clue(r"Call to ibv_reg_(?:dmabuf_)?mr\w* failed(?:.*Cannot allocate memory| *$| \[repeated)"),
            Clue(r"Call to ibv_create_[cq][qp]\w* failed(?:.*Cannot allocate memory| *$| \[repeated)"),
            Clue(r"Cannot allocate memory", beside=_CALLS_THAT_PIN),
            Clue(r"RLIMIT_MEMLOCK ", unless=r"unlimited|infinity"),
            Clue(r"while trying to allocate some locked memory"),
        ),
    ),
    Rule(
        causes.WRONG_HCA_SELECTED,
        ROOT,
        (
            Clue(r"device is incompatible with the local"),
            Clue(r"Attempted to (?:connect|merge) incompatible devices", unless="NCCL INFO"),
            Clue(r"Try selecting NICs of only one link type", unless="NCCL INFO"),
            *(it.given(link_layers_are_mixed, weight=FOLLOWS) for it in _NO_FIRST_CONTACT),
        ),
        yields_to=("link-down",),
        backed_by=(ADAPTERS,),
    ),
    Rule(
        causes.FABRIC_LOSS_OR_ROUTING,
        FOLLOWS,
        (
            Clue(*_RETRIES_USED_UP),
            Clue(r"IBV_WC_RETRY_EXC_ERR", unless="NCCL INFO|Got completion"),
            Clue(r"Transport retry count(?:er)? exceeded"),
            Clue(FAILED_CONNECTION),
        ),
        yields_to=("link-down", "pcie-acs-iommu", "wrong-hca-selected", NODE_FAILURE),
    ),
    Rule(
        causes.WRONG_GID_INDEX,
        ROOT,
        (
            *(it.given(gid_is_not_routed, not_on_infiniband) for it in _NO_FIRST_CONTACT),
            # With no GID in the log, this cannot be told from a fault of the fabric.
            *(it.given(no_gid_is_shown, on_roce, weight=FOLLOWS) for it in _NO_FIRST_CONTACT),
            Clue(FAILED_CONNECTION, because(_BAD_GID), not_on_infiniband, at_start),
        ),
        yields_to=("wrong-hca-selected", "link-down", "pcie-acs-iommu"),
        backed_by=(LogPattern(r"NCCL_IB_GID_INDEX set by environment"), LINK_LOCAL_GID),
    ),
    Rule(
        causes.LINK_DOWN,
        ROOT,
        (
            *(it.given(a_transfer_failed) for it in _PORT_EVENTS),
            *(it.given(retries_were_used_up, weight=FOLLOWS, lasts=True) for it in _PORT_EVENTS),
            *(it.given(job_failed, weight=FOLLOWS) for it in _PORT_EVENTS),
            *(it.given(weight=SLOW) for it in _PORT_EVENTS),
            Clue(r"Port module event.*Cable (?:unplugged|error)", a_transfer_failed),
        ),
        backed_by=(FAILED_TRANSFER,),
    ),
    Rule(
        causes.PCIE_ACS_IOMMU,
        ROOT,
        (Clue(FAILED_TRANSFER, status(4), at_start), Clue(FAILED_TRANSFER, status(4), weight=FOLLOWS)),
    ),
    Rule(
        causes.GPUDIRECT_DISABLED,
        SLOW,
        (
            Clue(r"NET/(?P<network>[\w ]+) : GPU Direct RDMA Disabled for HCA", lacks_gpudirect),
            *(Clue(it, lacks_gpudirect) for it in CHANNELS),
        ),
    ),
    Rule(
        causes.WRONG_SOCKET_INTERFACE,
        ROOT,
        (
            Clue(r"no socket interface found"),
            Clue(r"No usable listening interface found"),
            Clue(r"NET/Socket : no interface found"),
            Clue(r"No interface found in the same subnet", at_start, job_failed),
            Clue(r"Call to bind failed : Cannot assign", at_start, unless="RAS"),
            *(
                Clue(pattern, bootstrap_has_no_way_out, several_nodes, at_start, unless="retrying")
                for pattern in _CONNECT_FAILS
            ),
            *(
                Clue(pattern, bootstrap_spans_networks, at_start, unless="retrying", weight=FOLLOWS)
                for pattern in _CONNECT_FAILS
            ),
            Clue(BOOTSTRAP, nccl_never_connected, job_failed, weight=FOLLOWS),
        ),
        backed_by=(LogPattern(rf"NCCL INFO Bootstrap ?: Using (?:\[\d+\])?(?:{NO_WAY_OUT})"),),
    ),
    Rule(
        causes.GLOO_INTERFACE,
        ROOT,
        (
            Clue(r"Unable to find address for"),
            Clue(r"Unable to find interface for"),
            # One host offers IPv4, and another IPv6.
            Clue(r"address family mismatch", beside="gloo"),
            Clue(r"ss1\.ss_family == ss2\.ss_family"),
            Clue(r"gloo/transport/.*\[(?:127\.[\d.]+|::1)\]", several_nodes, beside="refused|timed out|timeout"),
            Clue(r"Gloo connectFullMesh failed", weight=FOLLOWS),
            Clue(r"Using the loopback address as fallback", several_nodes, job_failed, weight=FOLLOWS),
        ),
    ),
    Rule(
        causes.SHM_TOO_SMALL,
        ROOT,
        (
            Clue(r"failed to extend /dev/shm", unless="retrying"),
            Clue(r"posix_fallocate failed ?: No space left"),
            Clue(
                r"Error while creating shared memory segment",
                without(SHM_NOT_OPENED),
                unless="Too many open|Permission denied",
            ),
            Clue(r"No space left on device", beside=r"/dev/shm|</torch_|shared memory|\bshm\b", unless="retrying"),
            Clue(r"insufficient shared memory"),
            Clue(r"workers are out of shared memory"),
            Clue(r"exceeds /dev/shm size"),
            Clue(r"unable to write to file </torch_"),
            Clue(r"is killed by signal: Bus error", weight=FOLLOWS),
            # A backtrace: a segment that is larger than the room for it ends in SIGBUS.
            Clue(r" in ncclShmOpen", job_failed),
        ),
    ),
    # Ray's start
    Rule(
        causes.RAY_HEAD_UNREACHABLE,
        FOLLOWS,
        (
            Clue(r"(?:Failed|Unable) to connect to GCS", it_gave_up, nothing_ran_yet, unless="TaskEvent"),
            Clue(r"Timed out while waiting for GCS to become available", it_gave_up, nothing_ran_yet),
            Clue(r"Could not find any running Ray instance", nothing_ran_yet),
            Clue(r"Failed to connect to Ray cluster at", nothing_ran_yet),
            Clue(r"Failed to connect to Ray at address", nothing_ran_yet),
            Clue(r"Failed to get cluster ID from GCS", it_gave_up, nothing_ran_yet),
            Clue(r"from GCS\. Did GCS start successfully", nothing_ran_yet),
            Clue(r"Unable to connect to Redis at", it_gave_up, nothing_ran_yet),
            Clue(r"ray client connection timeout", nothing_ran_yet),
            Clue(r"Could not establish connection to redis", nothing_ran_yet),
        ),
    ),
    Rule(
        causes.PORT_IN_USE,
        ROOT,
        (
            Clue(r"is trying to use a port number"),
            Clue(r"No available ports\. Please specify a wider"),
            Clue(r"Address already in use", is_an_error, unless=_MOVES_ON + "|dashboard|metrics"),
            Clue(r"error.*(?:EADDRINUSE)", is_an_error, unless=_MOVES_ON),
            Clue(r"name: EADDRINUSE", is_an_error, unless=_MOVES_ON),
            Clue(r"Failed to start the grpc server\. The specified port"),
            Clue(r"Ray is trying to start at \S+ but is already running"),
            Clue(r"because it's already occupied", is_an_error, job_failed, weight=FOLLOWS),
            Clue(r"does not match persisted value", beside="Session name"),
            # torchrun's agent says so too when it goes on as a client.
            Clue(r"server socket has failed to listen", a_traceback_follows, at_start, weight=FOLLOWS),
            Clue(r"Address already in use", job_failed, unless=_MOVES_ON, weight=FOLLOWS),
        ),
    ),
    Rule(
        causes.RAY_VERSION_MISMATCH,
        ROOT,
        (
            Clue(r"Version mismatch: The cluster was started with", unless="patch version"),
            Clue(r"Ray version mismatch: cluster has", is_an_error),
            Clue(r"Python minor versions differ between client and server", is_an_error),
            Clue(r"Client Ray installation incompatible with server", is_an_error),
        ),
    ),
    Rule(
        causes.SOCKET_PATH_TOO_LONG,
        ROOT,
        (
            Clue(r"AF_UNIX path length cannot exceed"),
            Clue(r"AF_UNIX path too long"),
            Clue(r"is longer than 107 char"),
            Clue(r"File name too long", at_start, beside=r"boost::|\bbind\b|/sockets/"),
        ),
    ),
    Rule(
        causes.RAY_TOO_FEW_GPUS,
        FOLLOWS,
        (
            Clue(r"is less than total desired GPUs"),
            Clue(r"No available node types can fulfill", beside=r"[GN]PU|accelerator|^[^{]*$"),
            Clue(r"cannot be satisfied in this ray cluster"),
            Clue(r"required GPUs exceeds the total number of available"),
            Clue(r"Cannot provide a placement group of"),
            Clue(r"Ray does not allocate any GPUs on the driver node"),
            Clue(r"Current node has no GPU available"),
            Clue(r"Not enough GPUs", is_an_error, beside=r"Error\b"),
            Clue(r"is larger than the number of available GPUs"),
            # vLLM says so after 10 s, also where the group is only slow to come.
            Clue(r"Waiting for creating a placement group of specs for \d{3}", job_failed),
            Clue(r"tasks with infeasible resource requests", nothing_ran_yet),
            Clue(r"resource request cannot be scheduled right now: .*GPU"),
        ),
        yields_to=("ray-head-unreachable", "ray-cpu-overcommit"),
        backed_by=(LogPattern(r"Started a local Ray instance"),),
    ),
    Rule(
        causes.RAY_CPU_OVERCOMMIT,
        FOLLOWS,
        (
            Clue(r"Failed to register worker.*Raylet", nothing_ran_yet),
            Clue(r"Unable to register worker with raylet", nothing_ran_yet),
            Clue(r"have not registered within the timeout", at_start),
        ),
    ),
    Rule(
        causes.VISIBLE_DEVICES_CONFLICT,
        ROOT,
        (
            Clue(r"Please don't set ROCR_VISIBLE_DEVICES"),
            Clue(r"Please use (?:the same|either) HIP_VISIBLE_DEVICES"),
            Clue(r"Please use \w+ instead of ROCR_VISIBLE_DEVICES"),
        ),
    ),
    Rule(
        causes.DUPLICATE_GPU,
        ROOT,
        (Clue(r"Duplicate GPU detected"), Clue(r"Multiple Ranks are using the same GPU")),
    ),
    # Limits and memory
    Rule(
        causes.FILE_OR_THREAD_LIMIT,
        ROOT,
        (
            Clue(r"Too many open files", unless=r"\b(?:may|might|can|could) (?:cause|lead|see|result)|\bif you\b"),
            Clue(r"Resource temporarily unavailable", beside=r"thread\b|pthread|\bfork\b|what\(\)|system:11"),
            Clue(r"pthread_create failed"),
            Clue(r"Thread creation failed"),
            Clue(r"can't start new thread"),
            Clue(r"BlockingIOError: \[Errno 11\] Resource temporarily", at_start, weight=FOLLOWS),
            Clue(r"received 0 items of ancdata"),
        ),
    ),
    Rule(
        causes.HOST_OOM,
        ROOT,
        (
            Clue(r"node running low on memory"),
            Clue(r"killed due to memory pressure"),
            Clue(r"RayOutOfMemoryError"),
            Clue(r" oom_kill event", unless=r" 0 oom"),
            Clue(r" oom-kill event", unless=r" 0 oom|count: 0"),
            Clue(r"killed by the cgroup out-of-memory handler"),
            Clue(r"step tasks have been OOM Killed"),
            Clue(r"Out of memory: Kill(?:ed)? process"),
            Clue(r"invoked oom-killer"),
            Clue(r"tasks? \S+: Out Of Memory"),
            Clue(r" exceeded memory limit", beside="slurm|being killed|error"),
            Clue(r"Exceeded job memory limit"),
            Clue(r"Exceeded step memory limit"),
            Clue(r"oom-kill:constraint="),
            Clue(r"NODE_OUT_OF_MEMORY"),
            Clue(r"DefaultCPUAllocator: (?:can't allocate|not enough) memory"),
            Clue(r"(?:^|[ :])(?:_Array)?MemoryError\b", weight=FOLLOWS),
            Clue(r"Cannot allocate memory", is_an_error, beside=r"Errno 12|mmap|\bfork\b", weight=FOLLOWS),
            Clue(r"instance of 'std::bad_alloc'", weight=FOLLOWS),
        ),
    ),
    Rule(
        causes.CUDA_OOM,
        ROOT,
        (
            Clue(r"CUDA out of memory", unless=_ADVICE),
            Clue(r"HIP out of memory", unless=_ADVICE),
            Clue(r"(?:CUDA|HIP) (?:runtime |driver )?error(?: \(?2\)?)? ?: out of memory", unless=_ADVICE),
            Clue(r"Cuda failure (?:2 |\S+:\d+ )?'out of memory'", unless="NCCL INFO"),
            Clue(r"CUDA_ERROR_OUT_OF_MEMORY", unless="may not be an issue"),
            Clue(r"CUBLAS_STATUS_ALLOC_FAILED"),
            Clue(r"Failed to CUDA calloc"),
            Clue(r"Failed to CUDA malloc"),
            Clue(r"cudaErrorMemoryAllocation"),
            Clue(r"CUDNN_STATUS_ALLOC_FAILED"),
            # Each library words CUDA's own text in its own way.
            *(
                Clue(it, is_an_error, beside=r"(?:cuda|hip)\w* ?error|CUresult|\[CUDA\]", unless=_ADVICE)
                for it in (r"\(out of memory\)", "'out of memory'", ": out of memory")
            ),
            Clue(r"tokens that can be stored in KV cache"),
            Clue(r"larger than the available KV cache memory"),
            Clue(r"No available memory for the cache blocks"),
            Clue(r"is less than desired GPU memory utilization"),
            Clue(r"Not enough memory\. Please try to increase --mem-fraction"),
        ),
        yields_to=("duplicate-gpu",),
    ),
    # Hardware and Slurm
    Rule(
        causes.GPU_HARDWARE_FAULT,
        HARDWARE,
        (
            Clue(r"uncorrectable ECC error", unless=_NONE_COUNTED),
            Clue(r"uncorrectable NVLink error", unless=_NONE_COUNTED),
            Clue(r"Xid\b(?: \([^)]*\))?(?: error)?:? (?:48|62|64|74|79|94|95|119|120|140|143)\b"),
            Clue(r"fallen off the bus"),
            Clue(r"Unable to determine the device handle"),
            Clue(r"GPU is lost\. +Reboot the system"),
            Clue(r"over nvlink or a hardware error"),
            Clue(r"cudaErrorECCUncorrectable"),
            Clue(r"cudaErrorNvlinkUncorrectable"),
            Clue(r"CUDA_ERROR_ECC_UNCORRECTABLE"),
            Clue(r"CUDA_ERROR_NVLINK_UNCORRECTABLE"),
            Clue(r"NVMLError_GpuIsLost"),
            Clue(r"NV_ERR_GPU_IS_LOST"),
            Clue(r"ERROR_GPU_IS_LOST"),
            # NVLink 5's, most of which are harmless.
            Clue(r"Xid\b(?: \([^)]*\))?:? (?:14[4-9]|150)\b", beside=r"\bFatal\b|caused by previous"),
            Clue(r"GPU requires reset"),
            Clue(r"RmInitAdapter failed"),
            Clue(r"nvmlDeviceGetHandleBy\w+\(\w*\) failed: (?:Unknown Error|GPU is lost)"),
        ),
    ),
    Rule(
        causes.FABRIC_MANAGER_DOWN,
        ROOT,
        (
            Clue(r"system not yet initialized"),
            Clue(r"CUDA_ERROR_SYSTEM_NOT_READY"),
            Clue(r"cudaErrorSystemNotReady"),
            Clue(r"fabric manager NVIDIA GPU driver interface version \S+ don't match"),
            Clue(r"cuda\w* (?:\w+ ){0,3}error:? \(?802\b"),
            Clue(r"nvls\.cc:\d+ .*NCCL WARN Cuda failure", at_start, unless="out of memory|ECC|illegal"),
            Clue(r"Failed to bind NVLink SHARP", unless="Proceeding without|out of memory"),
        ),
    ),
    Rule(
        causes.NODE_FAILURE,
        ROOT,
        (
            Clue(r"Node failure on (?P<peer>[a-z0-9][][\w.,-]*)"),
            Clue(r" on failed node (?P<peer>[a-z0-9][\w.-]*)"),
            Clue(r"due to failure of node (?P<peer>[a-z0-9][\w.-]*)"),
            Clue(LOST_A_NODE),
            Clue(MARKED_DEAD, slurm_lost_a_node, weight=FOLLOWS),
            Clue(MARKED_DEAD, rdma_lost_it_too, weight=FOLLOWS),
            Clue(FAILED_TRANSFER, status(12), slurm_lost_a_node, weight=FOLLOWS),
        ),
        blames_the_peer=True,
    ),
    Rule(
        causes.ENDED_BY_SLURM,
        SLURM,
        (Clue(TIME_LIMIT, says="The job reached its time limit."), *map(Clue, MADE_WAY)),
        yields_to=(NODE_FAILURE,),
    ),
    # The trainer's settings and code
    Rule(
        causes.UNKNOWN_CONFIG_KEY,
        ROOT,
        (
            Clue(r"Could not override "),
            Clue(r"is not in struct"),
            Clue(r"ConfigAttributeError: (?:Missing key|Key )"),
            Clue(r"ConfigKeyError: (?:Missing key|Key )"),
            Clue(r"Config\.__init__\(\) got an unexpected keyword argument"),
        ),
    ),
    Rule(
        causes.BATCH_NOT_DIVISIBLE,
        ROOT,
        (
            Clue(r"only support equal chunk"),
            Clue(r"Micro batch size per gpu: 0 has to be greater"),
            Clue(r"len\(batch_lst\) \(\d+\) != chunks"),
            Clue(r"AssertionError: \d+ % \d+ != 0"),
            Clue(r"should be larger than 0 after normalization", beside=_OF_A_BATCH),
            *(Clue(it, job_failed) for it in BATCH_ASSERTIONS),
            *(
                Clue(rf"{words} divisible by", beside=_OF_A_BATCH)
                for words in ("must be", "should be", "not", "length", "evenly")
            ),
            *(Clue(rf"{words} multiple of", beside=_OF_A_BATCH) for words in ("be a", "not", "not a")),
            # DeepSpeed's.
            Clue(r"train_batch_size is not equal to micro_batch_per_gpu"),
        ),
    ),
    Rule(
        causes.RANK_DESYNC,
        FOLLOWS,
        (
            Clue(TIMED_OUT_WORK, ranks_parted),
            Clue(r"Detected mismatch between collectives on ranks"),
            Clue(r"Forward order differs across ranks"),
            Clue(r"DDP expects same model across all ranks"),
            # A peer sent more than this rank expected.
            Clue(r"op\.preamble\.length <= op\.nbytes"),
            Clue(r"collective mismatch error"),
            Clue(r"message truncated : receiving \d+ bytes", beside="NET/Socket"),
        ),
        yields_to=("fabric-loss-or-routing", "link-down", "pcie-acs-iommu", NODE_FAILURE),
    ),
)
RULE_OF = {rule.cause: rule for rule in RULES}
SIGNS = (
    *CONTEXT,
    *ERRORS,
    *(clue.sign for rule in RULES for clue in rule.clues),
    *(sign for rule in RULES for sign in rule.backed_by),
)
