"""NCCL's variables as NCCL reads them, and what is wrong with a value. NCCL itself checks none."""

from __future__ import annotations

import contextlib
import difflib
import os
import pwd
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from rdma_launch.errors import Problem
from rdma_launch.fabric.choices import Wishes, number
from rdma_launch.fabric.settings import NETWORK_PREFIXES
from rdma_launch.files import read
from rdma_launch.mounts import mount_of
from rdma_launch.nccl.names import NAMES, OTHERS

# In a container: the names that were set outside it. The others are the image's.
OUTER_NAMES_VARIABLE = "RDMA_LAUNCH_OUTER_NAMES"

_OF_AN_IMAGE = "an image does not know this node"
_SYSTEM_FILE = "etc/nccl.conf"
_RANGES = {
    "NCCL_IB_TIMEOUT": (0, 31),
    "NCCL_IB_RETRY_CNT": (0, 7),
    "NCCL_IB_QPS_PER_CONNECTION": (1, 128),
    "NCCL_IB_GID_INDEX": (-1, 255),
    "NCCL_IB_TC": (-1, 255),
    "NCCL_IB_FIFO_TC": (-1, 255),
    "NCCL_IB_SL": (-1, 15),
    "NCCL_IB_PKEY": (0, 65535),
    "NCCL_IB_ROCE_VERSION_NUM": (1, 2),
    "NCCL_IB_PCI_RELAXED_ORDERING": (0, 2),
    "NCCL_CROSS_NIC": (0, 2),
    "NCCL_NVLS_ENABLE": (0, 2),
    "NCCL_SOCKET_NTHREADS": (1, 16),
    "NCCL_NSOCKS_PERTHREAD": (1, 64),
    "NCCL_BUFFSIZE": (1, 2**31 - 1),
    **{f"NCCL_{bound}_{what}": (0, 2**31 - 1) for bound in ("MIN", "MAX") for what in ("NCHANNELS", "CTAS", "NRINGS")},
    **dict.fromkeys(["NCCL_NET_GDR_READ", "NCCL_IB_SPLIT_DATA_ON_QPS", "NCCL_IB_MERGE_NICS"], (0, 1)),
    **dict.fromkeys(["NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE", "NCCL_DMABUF_ENABLE"], (0, 1)),
    **{name: (0, 1) for name in NAMES if name.endswith("_DISABLE")},
}
_DISTANCES = ("LOC", "NVL", "NVB", "C2C", "PIX", "PXB", "P2C", "PXN", "PHB", "SYS")
_WORDS = {
    "NCCL_DEBUG": ("VERSION", "WARN", "INFO", "TRACE", "ABORT", "NONE"),
    "NCCL_NET_GDR_LEVEL": _DISTANCES,
    "NCCL_IB_GDR_LEVEL": _DISTANCES,
    "NCCL_P2P_LEVEL": _DISTANCES,
    "NCCL_SOCKET_FAMILY": ("AF_INET", "AF_INET6"),
    "NCCL_IB_ADDR_FAMILY": ("AF_INET", "AF_INET6"),
}
# NCCL passes over the others without a word unless they are in capitals.
_ANY_CASE = ("NCCL_DEBUG",)
_ADVICE = {
    "NCCL_IB_TIMEOUT": "It is an exponent, not microseconds: a try lasts 4.096 µs x 2^n. Write 22 (17 s).",
    "NCCL_IB_RETRY_CNT": "The hardware's field has three bits. Write 7, or remove it.",
    "NCCL_IB_TC": "Write the whole ToS byte, DSCP x 4 + 2: 106 for DSCP 26.",
}
_MOST_CHANNELS = 64
_LISTS = ("NCCL_IB_HCA", "NCCL_SOCKET_IFNAME")


def with_config_files(env: Mapping[str, str]) -> dict[str, str]:
    """The variables in effect: NCCL's files give what the environment does not."""
    return dict(read_wishes(env).inherited)


def read_wishes(
    environ: Mapping[str, str], stated: Mapping[str, str] | None = None, workdir: str = "", root: Path = Path("/")
) -> Wishes:
    """Gather what NCCL would get without the kit. `stated` is what the site file and the job add to `environ`."""
    inherited, origins = dict(environ), {}
    flaws: dict[str, str] = {}
    images_file = None
    if OUTER_NAMES_VARIABLE in environ:
        outer = environ[OUTER_NAMES_VARIABLE].split()
        for name in environ:
            if name.startswith(NETWORK_PREFIXES) and name not in outer:
                origins[name], flaws[name] = "the image", _OF_AN_IMAGE
        # Unless the node's file is mounted over it.
        mount = mount_of(Path("/", _SYSTEM_FILE), read(root / "proc/self/mounts") or "")
        if not mount or mount.point == "/":
            images_file = root / _SYSTEM_FILE
    for file in _config_files({**environ, **(stated or {})}, workdir, root):
        for name, value in re.findall(r"^(NCCL_\w+)=(.*)$", read(file) or "", re.MULTILINE):
            if name not in inherited:
                inherited[name], origins[name] = value, str(file)
                if file == images_file:
                    origins[name], flaws[name] = f"the image's {file}", _OF_AN_IMAGE
    for name in inherited.keys() & {*NAMES, "GLOO_SOCKET_IFNAME"}:
        for problem in variable_problems(name, inherited[name]):
            flaws[name] = problem.message
    return Wishes(inherited=inherited, origins=origins, flaws=flaws)


def _config_files(env: Mapping[str, str], workdir: str, root: Path) -> list[Path]:
    """List NCCL's files, the strongest first."""
    if named := env.get("NCCL_CONF_FILE"):
        return [Path(workdir, named), root / _SYSTEM_FILE]
    homes = []
    # NCCL asks the user database. A user who has moved $HOME means the file there, so that counts too.
    with contextlib.suppress(KeyError):
        homes.append(pwd.getpwuid(os.getuid()).pw_dir)
    homes += filter(None, [env.get("HOME")])
    return [*(root / home.lstrip("/") / ".nccl.conf" for home in homes), root / _SYSTEM_FILE]


def variable_problems(name: str, value: str) -> Iterator[Problem]:
    if name == "GLOO_SOCKET_IFNAME" and value.startswith(("=", "^")):
        yield Problem(f"{name}={value}: Gloo takes only exact names", "Remove the `=` or `^`, or use `interface`.")
    elif name not in NAMES:
        yield from _unknown(name)
    elif value and name in _RANGES:
        yield from _out_of_range(name, value)
    elif value and name in _WORDS and (value.upper() if name in _ANY_CASE else value) not in _WORDS[name]:
        old_form = _WORDS[name] is _DISTANCES and value.isdigit()
        if not old_form:
            yield Problem(f"{name}={value} is not a value that NCCL knows", f"Use one of: {', '.join(_WORDS[name])}.")
    elif name in _LISTS and re.search(r"[\s\"'=^;]", value.removeprefix("^").removeprefix("=")):
        fix = "Separate names with commas alone. `^` and `=` go once, at the front."
        yield Problem(f"{name}={value} holds what NCCL takes for part of a name", fix)


def _unknown(name: str) -> Iterator[Problem]:
    if name.upper().startswith(("NCCL", "NCL_", "NCC_", "NNCL_")) and not OTHERS.fullmatch(name):
        near = difflib.get_close_matches(name.upper(), NAMES, n=1, cutoff=0.75)
        fix = f"Did you mean `{near[0]}`?" if near else "Remove it, unless a plug-in or a newer NCCL reads it."
        yield Problem(f"NCCL has no variable {name}", fix, severity="warning")


def _out_of_range(name: str, value: str) -> Iterator[Problem]:
    low, high = _RANGES[name]
    amount = number(value)
    fix = _ADVICE.get(name) or ("Write 0 or 1." if (low, high) == (0, 1) else f"Write a number from {low} to {high}.")
    if amount is None:
        yield Problem(f"{name}={value} is no number to NCCL", fix)
    elif not low <= amount <= high:
        yield Problem(f"{name}={value} is outside {low} to {high}", fix)
    elif re.match(r"\s*0[0-7]", value) and amount != int(value):
        yield Problem(
            f"NCCL reads {name}={value} as octal, so as {amount}", "Drop the leading zero.", severity="warning"
        )
    elif name.endswith("_NCHANNELS") and amount > _MOST_CHANNELS:
        message = f"{name}={value} is a count of channels, not a size, and NCCL has at most {_MOST_CHANNELS}"
        yield Problem(message, "Write 4, or remove it.", severity="warning")
    elif name == "NCCL_IB_TIMEOUT" and amount < 14:
        effect = "waits for ever on a dead peer" if amount == 0 else "gives up within a fraction of a second"
        yield Problem(f"with {name}={value}, NCCL {effect}", fix, severity="warning")
