"""Each runtime's way of running a command in an image."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from rdma_launch.container.gpu_driver import amd_gpus
from rdma_launch.container.image import apptainer_program, reference
from rdma_launch.container.mounts import Bind
from rdma_launch.errors import LaunchError

# For these, the node's value beats the image's. For the rest, such as PATH, the image knows better.
_FROM_THE_NODE = re.compile(
    r"(NCCL|GLOO|UCX|FI|MC|NIXL|NVSHMEM|WANDB|HF|HUGGING_FACE|TENSORBOARD)_\w+|(?i:(https?|all|no)_proxy)|PYTHONNOUSERSITE",
    re.ASCII,
)
# Slurm sets these anew on each node.
_GRANTED_GPUS = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# Runs on each node. Only names are on its command line, since values may be secrets.
_PASS_TO_APPTAINER = 'for name in $2; do [[ -v $name ]] && export "$1$name=${!name}"; done; shift 2; exec "$@"'
# pyxis splits its list at the first two, and writes each path into a bash script, between double quotes.
_NOT_FOR_PYXIS = re.compile(r'[,:$`"]')


@dataclass(frozen=True)
class Entry:
    """The way into a container: options for srun, words before the command, and the environment of both."""

    environ: Mapping[str, str]
    srun_options: Sequence[str] = field(default_factory=list)
    prefix: Sequence[str] = field(default_factory=list)


def through_apptainer(image: str, binds: Sequence[Bind], workdir: str, gpus: bool, outer: Mapping[str, str]) -> Entry:
    program = apptainer_program()
    if not program:
        fix = "Load it in `setup`, install it from conda-forge, or set `container.runtime: pyxis`."
        raise LaunchError.of(f"{os.uname().nodename} has no apptainer on its PATH", fix)
    environ = _without_host_python(outer)
    passing = ["bash", "-c", _PASS_TO_APPTAINER, "-", f"{program.upper()}ENV_", " ".join(_passed_names(environ))]
    options = ["--no-eval", f"--pwd={workdir}", *(f"--mount={_apptainer_mount(bind)}" for bind in binds)]
    options += ["--rocm" if amd_gpus() else "--nv"] * gpus
    return Entry(environ, prefix=[*passing, program, "--quiet", "exec", *options, reference(image, "apptainer")])


def through_pyxis(image: str, binds: Sequence[Bind], workdir: str, gpus: bool, outer: Mapping[str, str]) -> Entry:
    environ = _for_enroot(outer, gpus)
    # enroot passes all of /dev, unless the site restricts that. Its own hook knows only Mellanox's cards.
    devices = [Bind(path, path) for path in ("/dev/infiniband", *["/dev/kfd", "/dev/dri"] * (gpus and amd_gpus()))]
    mounts = [_pyxis_mount(bind) for bind in [*binds, *(it for it in devices if os.path.exists(it.source))]]
    options = [
        f"--container-image={reference(image, 'pyxis').removeprefix('docker://')}",
        f"--container-mounts={','.join(mounts)}",
        f"--container-workdir={workdir}",
        f"--container-env={','.join(_passed_names(environ))}",
    ]
    return Entry(environ, srun_options=options)


def through_enroot(image: str, binds: Sequence[Bind], workdir: str, outer: Mapping[str, str]) -> Entry:
    """What pyxis does on a node, for a host where there is no job."""

    def fstab_line(bind: Bind) -> str:
        paths = (re.sub(r"[\s:\\]", lambda it: f"\\{ord(it[0]):03o}", path) for path in (bind.source, bind.target))
        return ":".join([*paths, "none", "x-create=auto,rbind" + ",ro" * bind.read_only])

    mounts = [word for bind in binds for word in ("--mount", fstab_line(bind))]
    in_workdir = ["sh", "-c", 'cd "$0" && exec "$@"', workdir]
    return Entry(_for_enroot(outer, gpus=False), prefix=["enroot", "start", *mounts, image, *in_workdir])


def refuse_for_pyxis(paths: Iterable[str]) -> None:
    for path in paths:
        if found := _NOT_FOR_PYXIS.search(path):
            fix = "Rename it, or set `container.runtime: apptainer`."
            raise LaunchError.of(f"pyxis cannot mount {path!r}, for the {found[0]} in its name", fix)


def _pyxis_mount(bind: Bind) -> str:
    refuse_for_pyxis([bind.source, bind.target])
    return f"{bind.source}:{bind.target}" + ":ro" * bind.read_only


def _apptainer_mount(bind: Bind) -> str:
    """A line of CSV, which unlike --bind can carry any path."""
    fields = ["type=bind", f"source={bind.source}", f"destination={bind.target}", *["ro"] * bind.read_only]
    return ",".join('"' + field.replace('"', '""') + '"' for field in fields)


def _for_enroot(outer: Mapping[str, str], gpus: bool) -> dict[str, str]:
    return {
        # A login shell would read the user's .profile, and put the host's Python before the image's.
        "ENROOT_LOGIN_SHELL": "n",
        # As with Apptainer, the user keeps their own id and home folder.
        "ENROOT_MOUNT_HOME": "y",
        "ENROOT_REMAP_ROOT": "n",
        # A hook brings in the driver by the two NVIDIA variables, and takes the job's before the image's.
        "NVIDIA_DRIVER_CAPABILITIES": "compute,utility",
        **_without_host_python(outer),
        "NVIDIA_VISIBLE_DEVICES": "all" if gpus and not amd_gpus() else "void",
    }


def _without_host_python(outer: Mapping[str, str]) -> dict[str, str]:
    """The home folder is mounted, and the packages in its .local would come before the image's."""
    return {"PYTHONNOUSERSITE": "1", **{name: value for name, value in outer.items() if name != "PYTHONHOME"}}


def _passed_names(environ: Mapping[str, str]) -> list[str]:
    return [*_GRANTED_GPUS, *sorted(filter(_FROM_THE_NODE.fullmatch, environ))]
