from __future__ import annotations

from dataclasses import asdict

from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.rdma_launch.host.policy import Policy
from ..module_utils.verify.caller import Caller
from ..module_utils.verify.responder import start_responder

DOCUMENTATION = """
module: traffic
short_description: Send real RDMA traffic between two neighbours, on each rail
description: Internal to the roles. The far end is started first, and ends by itself.
author: rdma-launch
"""
OPTIONS = {
    "end": {"choices": ["far", "near"], "required": True},
    "policy": {"type": "dict", "required": True},
    "management": {"type": "list", "elements": "str", "default": []},
    "near_address": {"required": True},
    "far_address": {"required": True},
    "port": {"type": "int"},
    "wait_s": {"type": "int", "default": 600},
    "timeout_s": {"type": "int", "default": 10},
    "min_gbps": {"type": "float", "default": 100},
}


def work(params: Params, outcome: Outcome) -> None:
    policy = Policy.from_json(params["policy"]).resolved(params["management"])
    if params["end"] == "far":
        outcome.result["port"] = start_responder(
            policy, params["far_address"], [params["near_address"]], params["wait_s"]
        )
    else:
        caller = Caller(policy, params["far_address"], params["timeout_s"], params["min_gbps"])
        outcome.result["links"] = [asdict(link) for link in caller.test(params["near_address"], params["port"])]


if __name__ == "__main__":
    run_module(OPTIONS, work)
