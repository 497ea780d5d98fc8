"""The job file's `container`, with its paths made whole."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from rdma_launch.container.image import is_path
from rdma_launch.container.mounts import Bind
from rdma_launch.container.python_path import checkouts_on
from rdma_launch.job.entry import program_of
from rdma_launch.job.hydra import flatten
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.python import stated_python
from rdma_launch.job.verl import named_files, text_of
from rdma_launch.run.plan import ContainerPlan

# Unless these are mounted, what VERL writes there is gone with the container.
_OUTPUT_KEYS = ("trainer.default_local_dir", "trainer.rollout_data_dir", "trainer.validation_data_dir")


def container_plan(loaded: LoadedJob) -> ContainerPlan | None:
    container = loaded.job.container
    if not container:
        return None

    def whole(path: str) -> str:
        return os.path.abspath(loaded.folder / os.path.expanduser(path))

    def folders(key: str) -> list[str]:
        path = _known_start(text_of(loaded.verl, key) or "", {**os.environ, **loaded.job.env})
        return [whole(path)] if path and "://" not in path else []

    # A reward function runs as a copy, and still reads the files beside its original.
    as_typed = flatten(loaded.source.find("verl")) if loaded.job.verl is not None else {}
    named = [path for keys in (as_typed, loaded.verl) for _, path, _ in named_files(keys)]
    files = [whole(os.path.dirname(path) if path.endswith(".py") else path) for path in dict.fromkeys(named)]
    program = program_of(loaded)
    files += filter(None, [program.file and os.path.dirname(program.file), program.config_folder])
    files += checkouts_on(loaded.job.env, loaded.folder)
    return ContainerPlan(
        image=whole(container.image) if is_path(container.image, loaded.folder) else container.image,
        runtime=container.runtime,
        python=stated_python(loaded.job.python or "python3", loaded.folder),
        binds=[Bind.parse(text, loaded.folder) for text in container.mounts],
        inputs=[str(loaded.folder), *files, *folders("trainer.resume_from_path")],
        outputs=[folder for key in _OUTPUT_KEYS for folder in folders(key)],
        host_verbs=container.host_verbs,
    )


def _known_start(path: str, env: Mapping[str, str]) -> str:
    """Return the folder that a path lies in for sure, whatever Hydra makes of its interpolations."""
    path = re.sub(r"\$\{oc\.env:(\w+)(?:,([^${}]*))?\}", lambda it: env.get(it[1], it[2] or it[0]), path)
    return os.path.dirname(path.partition("${")[0]) if "${" in path else path
