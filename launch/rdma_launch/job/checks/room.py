"""Whether VERL's checkpoints will fit on their disk."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from pathlib import Path

from rdma_launch.findings import Finding
from rdma_launch.job.hub import HubModel, hub_cache, snapshot, weight_files
from rdma_launch.job.load import LoadedJob
from rdma_launch.site_file import Site
from rdma_launch.util.files import read_object
from rdma_launch.verl.checkpoint_config import disk_problems
from rdma_launch.verl.overrides import text_of


def room_problems(loaded: LoadedJob, site: Site, run_dir: Path, runs: int) -> Iterator[Finding]:
    """Yield a finding if the checkpoints of so many such runs will not fit on their disk."""
    return disk_problems(loaded.verl_job, run_dir, runs, lambda key: _parameters(key, loaded, site))


def _parameters(key: str, loaded: LoadedJob, site: Site) -> int:
    """From the size of the weights; for a model that is not here, from a name such as Qwen2-7B."""
    if not (path := text_of(loaded.verl, key)):
        return 0
    cache = hub_cache(loaded.variables(site), loaded.folder)
    folder = snapshot(HubModel(key, path, loaded.place()), cache) or loaded.folder / os.path.expanduser(path)
    if files := weight_files(folder):
        config = read_object(folder / "config.json")
        width = 4 if (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32" else 2
        return sum(map(os.path.getsize, files)) // width
    named = re.search(r"[-_]([0-9]{1,4}(?:\.[0-9]+)?)([bm])(?![a-z0-9])", Path(path).name.lower())
    return int(float(named[1]) * (1e9 if named[2] == "b" else 1e6)) if named else 0
