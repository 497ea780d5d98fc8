"""Loads pyxis into Slurm, and gives enroot the settings that ordinary users need.

slurmd is never restarted: each srun and each step reads plugstack.conf anew.
"""

from __future__ import annotations

import fnmatch
import glob
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .blocks import block_of, with_block
from .managed_files import FILE_OPTIONS, file_changes, whole_file
from .operating_system import numbers
from .rdma_launch.errors import LaunchError
from .rdma_launch.host.system import NOT_FOUND, Change, attempt, has, make_folder
from .rdma_launch.util.files import read

STACK = Path("/etc/slurm/plugstack.conf")
DROP_IN = Path("/etc/slurm/plugstack.conf.d/rdma-launch-pyxis.conf")
# It comes and goes with the package, and Slurm skips an include that is missing. It says `required`, which must stay:
# were the plug-in `optional`, a step whose container fails to start would run on the bare node.
PACKAGES_CONF = Path("/usr/share/pyxis/pyxis.conf")
# enroot keeps the first value that it reads, so enroot.conf and the site's own drop-ins win.
_SETTINGS = Path("/etc/enroot/enroot.conf.d/zz-rdma-launch.conf")
_MOUNTS = Path("/etc/enroot/mounts.d/50-rdma-launch.fstab")
# Release 0.1.0 set MELLANOX_VISIBLE_DEVICES here, which hides every other vendor's cards.
_MELLANOX_ONLY = Path("/etc/enroot/environ.d/50-rdma-launch.env")
_RUN_FOLDER = Path("/run/pyxis")
_OPTION = "--container-image"
_HEADER = "# Written by rdma-launch.\n"
_DEEPEST_INCLUDE = 8
_FIRST_WITH_DROP_INS = (3, 4)
_AS_NOBODY = ("setpriv", "--reuid=65534", "--regid=65534", "--clear-groups")


def in_place() -> bool:
    """Say whether this host has any of our settings."""
    return _we_load_it() or any(path.exists() for path in (_SETTINGS, _MOUNTS, _MELLANOX_ONLY))


def removal() -> Iterator[Change]:
    """Take our settings away. The packages and the users' containers stay."""
    yield from _unloading()
    for path in (_SETTINGS, _MOUNTS, _MELLANOX_ONLY):
        yield from whole_file(path, None)


def installation(folder: str, compute: bool, check_mode: bool) -> Iterator[Change]:
    """Each change must be applied before the next is asked for: Slurm is tried in between."""
    if _site_loads_it():
        yield from removal()
        return
    # A dry run has not installed the packages.
    installed = not check_mode or (PACKAGES_CONF.exists() and has("srun"))
    if installed and (reason := _why_it_cannot_load()):
        yield from _unloading()
        fix = "Install a pyxis that was built for this release of Slurm, and run this again."
        raise LaunchError.of(f"pyxis is left off, since it would stop every job: {reason}", fix)
    yield from whole_file(_SETTINGS, enroot_settings(folder, compute))
    # A site may restrict /dev, and enroot's own hook then brings back only Mellanox's cards.
    cards = "/dev/infiniband /dev/infiniband none x-create=auto,rbind,nofail,silent 0 0\n"
    yield from whole_file(_MOUNTS, _HEADER + cards if compute else None)
    yield from whole_file(_MELLANOX_ONLY, None)
    # From its next start, slurmd makes this itself.
    if compute and not _RUN_FOLDER.is_dir():
        yield Change(f"{_RUN_FOLDER}/", "", "a folder", partial(make_folder, _RUN_FOLDER))
    yield from whole_file(DROP_IN, f"{_HEADER}include {PACKAGES_CONF}\n")
    yield from _block(f"include {DROP_IN}" if _needs_block() else "")
    if not check_mode and _OPTION not in attempt(["srun", "--help"]).stdout:
        fix = f"Add `include {DROP_IN}` to the site's plugstack.conf, and run this again."
        raise LaunchError.of(f"Slurm does not load pyxis, as it does not read {DROP_IN}", fix)


def enroot_settings(folder: str, compute: bool) -> str:
    """enroot's defaults need a login session, and unpack each node's image at one place in the shared home folder."""
    # enroot evaluates each value as the user. Anyone can write in the folder, so another's subfolder is not taken.
    own = f'd={shlex.quote(folder)}/$EUID; mkdir -p -m 700 "$d" && [ -O "$d" ] && [ ! -L "$d" ] && echo "$d"'
    names = {"ENROOT_RUNTIME_PATH": "run", **({"ENROOT_DATA_PATH": "data"} if compute else {})}
    return _HEADER + "".join(f"{key} $({own}/{name})\n" for key, name in names.items())


def shortfalls(gpus: bool) -> Iterator[str]:
    """Name what users will find not to work here, each with its fix."""
    add = "Add a repository that has it to `rdma_mirrors`."
    if gpus and not has("nvidia-container-cli"):
        yield f"No container with GPUs can start without libnvidia-container-tools. {add}"
    if not has("squashfuse"):
        yield f"`rdma-launch check` cannot open a .sqsh file without squashfuse. {add}"
    if "cap_sys_admin" not in attempt(["sh", "-c", 'getcap "$(command -v enroot-aufs2ovlfs)"']).stdout:
        yield f"Only root can pull an image without enroot+caps. {add}"
    # `enroot version` would make folders for root.
    version = re.search(r'ENROOT_VERSION="(.*)"', read(Path(shutil.which("enroot") or "/usr/bin/enroot")) or "")
    if _SETTINGS.exists() and version and numbers(version[1]) < _FIRST_WITH_DROP_INS:
        yield f"This enroot does not read {_SETTINGS}, so only root's containers start. Install 3.4 or later."
    if (trial := attempt([*_AS_NOBODY, "enroot-nsenter", "--user", "--mount", "true"])).code:
        yield f"Users cannot start containers: {trial.ending}. Allow user namespaces, in sysctl and in AppArmor."


def stack_lines(path: Path, depth: int = 0) -> Iterator[tuple[str, str]]:
    """Yield each `include` and each `plugin` that Slurm meets from this file on, leaving out our own."""
    for line in with_block(f"{read(path) or ''}\n", "").splitlines():
        words = line.partition("#")[0].split()
        if len(words) > 1 and words[0] == "include":
            pattern = os.path.join(path.parent, words[1])
            yield "include", pattern
            for file in map(Path, sorted(glob.glob(pattern))):
                if file != DROP_IN and depth < _DEEPEST_INCLUDE:
                    yield from stack_lines(file, depth + 1)
        elif len(words) > 1:
            yield "plugin", words[1]


def _we_load_it() -> bool:
    return DROP_IN.exists() or bool(block_of(read(STACK) or ""))


def _site_loads_it() -> bool:
    if any(kind == "plugin" and "pyxis" in Path(name).name for kind, name in stack_lines(STACK)):
        return True
    # The site may keep its plugstack.conf elsewhere.
    return not _we_load_it() and _OPTION in attempt(["srun", "--help"]).stdout


def _needs_block() -> bool:
    """Debian's plugstack.conf includes the folder. We write in another only if it is new, or has our block."""
    if any(kind == "include" and fnmatch.fnmatchcase(str(DROP_IN), name) for kind, name in stack_lines(STACK)):
        return False
    text = read(STACK)
    return text is None or bool(block_of(text))


def _block(text: str) -> Iterator[Change]:
    return file_changes({**dict.fromkeys(FILE_OPTIONS), "path": STACK, "state": "file", "block": text, "when": True})


def _unloading() -> Iterator[Change]:
    yield from _block("")
    yield from whole_file(DROP_IN, None)


def _why_it_cannot_load() -> str | None:
    """Try the plug-in in this host's srun, under a configuration that no job sees."""
    if not PACKAGES_CONF.exists():
        return f"there is no {PACKAGES_CONF}"
    with tempfile.TemporaryDirectory() as folder:
        conf = Path(folder, "slurm.conf")
        own = re.findall(r"(?im)^PluginDir=.*$", read(STACK.with_name("slurm.conf")) or "")
        conf.write_text(
            "\n".join(["ClusterName=trial", "SlurmctldHost=localhost", f"PlugStackConfig={PACKAGES_CONF}", *own, ""])
        )
        trial = attempt(["srun", "--help"], env={"SLURM_CONF": str(conf)})
    if _OPTION in trial.stdout:
        return None
    if "spank" in trial.stderr:
        return " ".join(trial.stderr.split())
    # This says nothing of the plug-in, so what is in place stays.
    fix = "Put Slurm's programs on root's PATH." if trial.code == NOT_FOUND else "Check that `srun --help` works."
    raise LaunchError.of(f"cannot try pyxis in this host's Slurm: {trial.stderr.strip()}", fix)
