from __future__ import annotations

from ..module_utils.ledger import CONSENT, Ledger
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.ownership import conflicts
from ..module_utils.rdma_launch.errors import LaunchError

DOCUMENTATION = """
module: check_files
short_description: Refuse to go on if someone has edited a file of ours
description: Internal to the roles. It is for a host that a limited run does not survey, and yet tells of new members.
author: rdma-launch
"""
OPTIONS = {"claims": {"type": "dict", "required": True}}


def work(params: Params, outcome: Outcome) -> None:
    found = conflicts(params["claims"], Ledger.load())
    if edited := [it for it in found if it.edited and it.path not in [*CONSENT.replace, *CONSENT.keep]]:
        raise LaunchError(*(it.problem() for it in edited))


if __name__ == "__main__":
    run_module(OPTIONS, work)
