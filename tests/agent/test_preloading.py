import os
import sys
from pathlib import Path

import pytest

import rdma_launch
from rdma_launch.agent.children import Children
from rdma_launch.agent.preload import client
from rdma_launch.agent.scratch import Scratch
from rdma_launch.job.load import load_job
from rdma_launch.job.resolve import Target, resolve
from rdma_launch.plan import JOB_PYTHON, Plan
from rdma_launch.protocol import Notice
from rdma_launch.run.folder import RunFolder
from rdma_launch.site_file import Site
from support.launcher import wait_for


class Channel:
    def __init__(self):
        self.log, self.notices = b"", []

    def send_log(self, _name, data):
        self.log += data

    def send(self, message):
        assert isinstance(message, Notice)
        self.notices.append(message.text)


def plan(*arguments):
    return Plan("test", "/run", "/job", [JOB_PYTHON, *arguments])


@pytest.mark.parametrize(
    ("keys", "preloaded"),
    [
        ("gpus_per_node: 8\nverl: {}", True),
        ("verl: {actor_rollout_ref.rollout.name: vllm}", True),
        ("verl: {reward.reward_model.rollout.name: vllm}", True),
        ("config: own.yaml\nverl: {}", True),
        ("gpus_per_node: 8\nverl: {actor_rollout_ref.rollout.name: sglang}", False),
        ("verl: {trainer.experiment_name: vllm}", False),
    ],
)
def test_vllm_is_preloaded_only_for_a_job_that_uses_it(tmp_path, keys, preloaded):
    (tmp_path / "own.yaml").write_text("actor_rollout_ref: {rollout: {name: vllm}}")
    (tmp_path / "job.yaml").write_text(f"name: test\n{keys}")
    resolved = resolve(load_job(tmp_path / "job.yaml", []), RunFolder(tmp_path / "run"), Target(Site(), local=True))
    assert any("vllm" in group for group in client.libraries_for(resolved.plan)) == preloaded


@pytest.mark.parametrize("cpus", [1, 8])
def test_the_agent_passes_each_warning_on_once_and_reports_the_servers_death(tmp_path, monkeypatch, cpus):
    monkeypatch.setattr(client, "libraries_for", lambda _: [("json",)])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cpus))
    (tmp_path / "program.py").write_text("print('ran')")
    scratch, children, channel = Scratch.create({}), Children(str(tmp_path)), Channel()
    scratch.kit.symlink_to(Path(rdma_launch.__file__).parents[1])
    node = client.Preloading(plan("-m", "program"), scratch, os.environ, children, channel)
    server = node._server.process
    try:
        assert server.stdin.closed == (cpus == 8)
        node.begin()
        wait_for(lambda: b"imported" in channel.log)
        command = [sys.executable, str(client.relay_of(scratch)), "--program", "-m", "program"]
        for _ in range(2):
            program = children.start(command, {**os.environ, "UNHEARD_OF": "1"}, lambda _: None)
            program.close_input()
            assert program.process.wait(60) == 0 and program.last_line() == "ran"
        wait_for(lambda: channel.log.count(b"UNHEARD_OF") == 2)
    finally:
        server.kill()
        node.on_exit(server.pid, server.wait())
        scratch.remove()
    assert len(channel.notices) == 2
    assert "its own UNHEARD_OF" in channel.notices[0] and "killed by signal 9" in channel.notices[1]
