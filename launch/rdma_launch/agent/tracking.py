"""What W&B and TensorBoard are told, so that all of a run's attempts make one curve."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from rdma_launch.files import read
from rdma_launch.run.plan import Briefing

OFFLINE_FOR_NO_KEY = "W&B has no key, so it logs offline"
NO_KEY_FIX = "Export WANDB_API_KEY or run `wandb login`; or say WANDB_MODE: offline under `env`."


def tracking_defaults(briefing: Briefing) -> dict[str, str]:
    run_dir = briefing.plan.run_dir
    # VERL opens one W&B run. Any other program may open several, which one id would merge.
    one_run = {"WANDB_RUN_ID": briefing.wandb_id, "WANDB_RESUME": "allow"} if briefing.plan.verl else {}
    return {
        **one_run,
        "RDMA_LAUNCH_WANDB_RUN_ID": briefing.wandb_id,
        "WANDB_DIR": run_dir,
        "TENSORBOARD_DIR": os.path.join(run_dir, "tensorboard"),
    }


def wandb_would_prompt(env: Mapping[str, str]) -> bool:
    """With no terminal to prompt on, it would end the training."""
    if any(map(env.get, ("WANDB_MODE", "WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))):
        return False
    logins = read(Path(env.get("NETRC") or os.path.expanduser("~/.netrc"))) or ""
    # `wandb login --host` stores another server's key, under a name that only its own settings know.
    return "wandb" not in logins and "login user" not in " ".join(logins.split())
