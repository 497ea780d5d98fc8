"""Whether VERL's checkpoints will fit on their disk."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from rdma_launch.findings import Finding
from rdma_launch.job.hub import HubModel, hub_cache, job_variables, snapshot, weight_files
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.verl import ONLY_THE_LAST_STEP, count_of, text_of, verl_launch
from rdma_launch.run.folder import RunFolder
from rdma_launch.site_file import Site
from rdma_launch.util.files import read_object
from rdma_launch.verl.checkpoints import NEWER_ONES_KEPT

# In float32: the weights, and Adam's two moments. With LoRA, only the weights count.
_BYTES_A_PARAMETER, _WITH_LORA = 12, 4
# Whatever the settings, a checkpoint has the weights in 16 bits.
_LEAST_BYTES_A_PARAMETER = 2
_FOLDER_KEY = "trainer.default_local_dir"


def room_problems(loaded: LoadedJob, site: Site, run_dir: Path, runs: int) -> Iterator[Finding]:
    """`runs` is how many such runs share the disk."""
    if loaded.job.verl is None:
        return
    keys = verl_launch(loaded, RunFolder(run_dir)).overrides
    every, own_folder = count_of(keys, "trainer.save_freq", 0), text_of(loaded.verl, _FOLDER_KEY)
    if not every or re.search(r"://|^\$\{", own_folder or ""):
        return
    trained = [
        "actor_rollout_ref.model",
        "model",
        *["critic.model"] * (text_of(keys, "algorithm.adv_estimator") in (None, "gae")),
    ]
    sizes = {model: _parameters(f"{model}.path", loaded, site) for model in trained}
    one = sum(
        size * (_WITH_LORA if count_of(keys, f"{it}.lora_rank", 0) else _BYTES_A_PARAMETER)
        for it, size in sizes.items()
    )
    saves = 1 if every == ONLY_THE_LAST_STEP else -(-count_of(keys, "trainer.total_training_steps", 0) // every)
    keep_key = "trainer.max_ckpt_to_keep" if loaded.job.runner == "torchrun" else "trainer.max_actor_ckpt_to_keep"
    is_pruned = not (own_folder or loaded.verl.keys() & {"trainer.save_freq", keep_key})
    kept = NEWER_ONES_KEPT if is_pruned else count_of(keys, keep_key, 0)
    # An old one goes only once the new one is whole. With no end in sight, there will be two at least.
    count = runs * min(filter(None, [saves, kept and kept + 1]), default=2)
    folder = Path(os.path.abspath(loaded.folder / os.path.expanduser(own_folder) if own_folder else run_dir))
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if (free := shutil.disk_usage(existing).free) >= one * count:
        return
    hopeless = loaded.job.preflight and free < _LEAST_BYTES_A_PARAMETER * sum(sizes.values())
    message = f"{count} checkpoint(s) of about {_size(one)} will not fit in {folder}, which has {_size(free)} free"
    fix = f"Choose a larger disk with {f'`{_FOLDER_KEY}`' if own_folder else '--run-dir'}, or keep fewer with "
    place = next(
        (loaded.verl[key].value.place for key in (_FOLDER_KEY, "trainer.save_freq") if key in loaded.verl), None
    )
    fix += "`trainer.save_freq: -1`." if every == ONLY_THE_LAST_STEP else "`trainer.max_actor_ckpt_to_keep`."
    yield (place or loaded.place("retries")).problem(message, fix, "error" if hopeless else "warning")


def _parameters(key: str, loaded: LoadedJob, site: Site) -> int:
    """From the size of the weights; for a model that is not here, from a name such as Qwen2-7B."""
    if not (path := text_of(loaded.verl, key)):
        return 0
    cache = hub_cache(job_variables(loaded, site), loaded.folder)
    folder = snapshot(HubModel(key, path, loaded.place()), cache) or loaded.folder / os.path.expanduser(path)
    if files := weight_files(folder):
        config = read_object(folder / "config.json")
        width = 4 if (config.get("dtype") or config.get("torch_dtype") or "float32") == "float32" else 2
        return sum(map(os.path.getsize, files)) // width
    named = re.search(r"[-_]([0-9]{1,4}(?:\.[0-9]+)?)([bm])(?![a-z0-9])", Path(path).name.lower())
    return int(float(named[1]) * (1e9 if named[2] == "b" else 1e6)) if named else 0


def _size(amount: int) -> str:
    return f"{amount / 1e9:.1f} GB" if amount >= 1e9 else f"{amount / 1e6:.1f} MB"
