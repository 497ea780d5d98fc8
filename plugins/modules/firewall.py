from __future__ import annotations

import json
from dataclasses import astuple
from functools import partial

from ..module_utils.firewalls import firewalld_changes, firewalld_runs, ufw_changes, ufw_runs
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.rdma_launch.host.nftables import RULES, Opening, nftables_changes
from ..module_utils.rdma_launch.host.system import Change, load_state, locked, save_state
from ..module_utils.survey import first_local_port

DOCUMENTATION = """
module: firewall
short_description: Open ports to the cluster's networks, in whichever of firewalld, ufw and nftables runs
description: Internal to the roles. It turns no firewall on, closes nothing, and removes only rules of its own.
author: rdma-launch
"""
OPTIONS = {
    "networks": {"type": "list", "elements": "str", "required": True},
    # Such as udp/4791 or tcp/6817-6819. tcp/jobs stands for the launcher's ports and the ephemeral ones.
    "ports": {"type": "list", "elements": "str", "required": True},
}
_FIRST_JOB_PORT = 11000


def work(params: Params, outcome: Outcome) -> None:
    jobs = f"{min(_FIRST_JOB_PORT, first_local_port())}-65535"
    ports = [port.replace("jobs", jobs).split("/") for port in params["ports"]]
    openings = sorted({Opening(network, *port) for network in params["networks"] for port in ports})
    ufw = ufw_runs()
    stored = load_state(RULES)
    wanted = {"openings": [list(astuple(it)) for it in openings], "others_tables": ["ip filter"] if ufw else []}
    with locked("firewall"):
        if stored != wanted:
            texts = ["\n".join(json.dumps(row) for rows in it.values() for row in rows) for it in (stored, wanted)]
            outcome.apply([Change("the openings at boot", *texts, partial(save_state, RULES, wanted))])
        outcome.apply(firewalld_changes(openings) if firewalld_runs() else [])
        outcome.apply(ufw_changes(openings) if ufw else [])
        outcome.apply(nftables_changes(openings, ["ip filter"] if ufw else []))


if __name__ == "__main__":
    run_module(OPTIONS, work)
