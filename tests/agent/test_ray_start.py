"""`ray start` under a made-up Ray that lacks what the kit reaches for."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rdma_launch
from rdma_launch.agent.preload import NOTICE
from rdma_launch.kit import helper_command
from rdma_launch.protocol import Release, encode

COMMAND_LINE = """
import importlib, os, types
from ray._private import node, ray_constants

def cli(arguments, prog_name):
    if hasattr(ray_constants, "RAY_START_HOOK"):
        module, _, function = os.environ["RAY_START_HOOK"].rpartition(".")
        getattr(importlib.import_module(module), function)(types.SimpleNamespace(), True)
    node.Node().start_raylet()
"""
RAY = {
    "scripts/scripts.py": COMMAND_LINE,
    "serve/scripts.py": "",
    "_private/ray_constants.py": "RAY_START_HOOK = 'RAY_START_HOOK'",
    "_private/node.py": "import os\nclass Node:\n    def start_raylet(self): print('raylet', os.environ['NCCL_NET'])",
}
CHANGED_RAYLET = "DASHBOARD_AGENT_LISTEN_PORT_NAME = ''\ndef persist_port(): pass"


@pytest.mark.parametrize(
    ("changes", "notice"),
    [
        ({}, None),
        ({"scripts/scripts.py": "import ray.serve.scripts" + COMMAND_LINE}, None),
        ({"_private/ray_constants.py": ""}, "no hook in `ray start`"),
        ({"_raylet.py": CHANGED_RAYLET}, "keeps its own limit"),
    ],
)
def test_the_raylet_starts_all_the_same_with_the_settled_environment(tmp_path, changes, notice):
    for name, text in {"__init__.py": "", **RAY, **changes}.items():
        (tmp_path / "ray" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "ray" / name).write_text(text)
    command = helper_command(sys.executable, Path(rdma_launch.__file__).parents[1], "rdma_launch.agent.ray.start")
    env = {"PYTHONPATH": str(tmp_path), "NCCL_NET": "IB", "PATH": os.defpath}
    release = encode(Release({"NCCL_NET": "Socket"}))
    *said, last = subprocess.check_output([*command, "/home", "relay"], env=env, input=release).decode().splitlines()
    assert last == "raylet Socket"
    assert [NOTICE in line and notice in line for line in said] == ([True] if notice else [])
