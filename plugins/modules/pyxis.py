from __future__ import annotations

from ..module_utils import pyxis
from ..module_utils.outcome import Outcome, Params, run_module

DOCUMENTATION = """
module: pyxis
short_description: Load pyxis into Slurm and set enroot up for ordinary users, or take those settings away
description:
  - Internal to the roles. The plug-in is tried in this host's Slurm before any job sees it.
  - Where the site loads pyxis itself, its settings are left alone.
author: rdma-launch
"""
OPTIONS = {
    "wanted": {"type": "bool", "required": True},
    "folder": {"required": True},
    "compute": {"type": "bool", "default": False},
    "gpus": {"type": "bool", "default": False},
}


def work(params: Params, outcome: Outcome) -> None:
    if not params["wanted"]:
        outcome.apply(pyxis.removal())
        return
    outcome.apply(pyxis.installation(params["folder"], params["compute"], outcome.check_mode))
    if not outcome.check_mode:
        outcome.result["shortfalls"] = list(pyxis.shortfalls(params["gpus"]))


if __name__ == "__main__":
    run_module(OPTIONS, work)
