"""The job's `container` against this host's files and programs."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import rdma_launch
from rdma_launch.container import (
    APPTAINER,
    PYXIS,
    Bind,
    Entry,
    apptainer_program,
    prefix_for,
    refuse_for_pyxis,
    runtime_for,
    through_apptainer,
    through_enroot,
    with_borrowed_verbs,
    without_the_hosts,
)
from rdma_launch.errors import LaunchError
from rdma_launch.findings import Finding
from rdma_launch.job.interpreter import container_plan
from rdma_launch.job.load import LoadedJob
from rdma_launch.plan import ContainerPlan
from rdma_launch.run.container_entry import binds_of

KIT_INSIDE = Path("/.rdma-launch/kit")
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH")


def container_problems(loaded: LoadedJob, local: bool) -> Iterator[Finding]:
    container = container_plan(loaded)
    if not container:
        return
    place, runtime = loaded.place, runtime_for(container.image, container.runtime, local)
    if local and runtime == PYXIS:
        yield place("container", "runtime").problem("pyxis needs Slurm", "Add --set container.runtime=apptainer.")
    elif runtime == PYXIS:
        try:
            refuse_for_pyxis(path for bind in binds_of(container) for path in (bind.source, bind.target))
        except LaunchError as error:
            yield place("container").problem(error.problems[0].message, error.problems[0].fix)
    if not container.image.startswith("/") and not local:
        message = f"the nodes will each pull {container.image}, within `timeouts.start`"
        yield place("container", "image").problem(message, "`rdma-launch fetch` pulls it once, from here.", "warning")
    if loaded.job.setup:
        return  # It may make or load what is missing.
    # On a cluster, the nodes may have what this host lacks.
    severity = "error" if local else "warning"
    if local and not apptainer_program():
        yield place("container").problem(
            "there is no apptainer on the PATH", "Install it; conda-forge's needs no root."
        )
    if container.image.startswith("/") and not os.path.exists(container.image):
        message = f"the image {container.image} does not exist"
        yield place("container", "image").problem(message, "Paths start at the job file.", severity)
    for index, bind in enumerate(container.binds):
        if not os.path.exists(bind.source):
            message = f"{bind.source} does not exist, so it cannot be mounted"
            yield place("container", "mounts", index).problem(message, "Make it, or remove the mount.", severity)


def why_closed(container: ContainerPlan, local: bool) -> str | None:
    """What keeps this host from looking inside the image. Nothing is ever pulled for a check."""
    if not (container.image.startswith("/") and os.path.exists(container.image)):
        return "the image is not on this host"
    if not all(os.path.exists(bind.source) for bind in container.binds):
        return "a mount is not on this host"
    if runtime_for(container.image, container.runtime, local) == APPTAINER:
        return None if apptainer_program() else "this host has no apptainer"
    return None if shutil.which("enroot") else "this host has no enroot"


def entry_here(container: ContainerPlan, local: bool, workdir: Path, stated: Mapping[str, str]) -> Entry:
    """Into the image on this host, with our own code in KIT_INSIDE, and the variables that the job states."""
    kit = Bind(str(Path(rdma_launch.__file__).parent), str(KIT_INSIDE / rdma_launch.__name__), read_only=True)
    binds = binds_of(replace(container, binds=[*container.binds, kit]))
    # These must beat the image's, and mean nothing to the runtime outside it.
    paths = {name: value for name, value in stated.items() if name in _SEARCH_PATHS}
    environ = {**os.environ, **{name: value for name, value in stated.items() if name not in paths}}
    environ = without_the_hosts(environ, stated)
    paths.update(with_borrowed_verbs(paths) if container.host_verbs else {})
    if runtime_for(container.image, container.runtime, local) == PYXIS:
        entry = through_enroot(container.image, binds, str(workdir), environ)
    else:
        entry = through_apptainer(container.image, binds, str(workdir), False, environ)
    return replace(entry, prefix=[*entry.prefix, *prefix_for(stated), "env", *map("=".join, paths.items())])
