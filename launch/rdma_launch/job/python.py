"""Which Python a job gets."""

from __future__ import annotations

import importlib.util
import os
import sys
from dataclasses import dataclass
from typing import Literal

from rdma_launch.job.load import LoadedJob
from rdma_launch.site_file import Site


@dataclass(frozen=True)
class JobPython:
    path: str
    source: Literal["job", "site", "guess"]


def job_python(loaded: LoadedJob, site: Site) -> JobPython:
    stated = loaded.job.python or site.python
    if stated is None:
        # The launcher's own, unless it was installed apart from Ray.
        suffices = loaded.job.runner != "ray" or importlib.util.find_spec("ray")
        # site.yml installs the launcher in isolated mode, with a Python that only login hosts have.
        return JobPython(sys.executable if suffices and not sys.flags.isolated else "python3", "guess")
    # Links are not followed: a virtual environment's Python is one.
    path = os.path.abspath(loaded.folder / os.path.expanduser(stated)) if "/" in stated else stated
    return JobPython(path, "job" if loaded.job.python else "site")
