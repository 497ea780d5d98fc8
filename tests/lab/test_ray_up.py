"""The commands of a `ray up` file, run on the lab's nodes as Ray would run them over SSH."""

import json
import subprocess
import sys

import pytest
import yaml

from labkit.layout import NODE_DISK
from support.launcher import python

pytestmark = [pytest.mark.slurm, pytest.mark.xdist_group("ray")]

VALIDATE = """
import sys, yaml
from ray.autoscaler._private.util import prepare_config, validate_config
validate_config(prepare_config(yaml.safe_load(sys.stdin)))
"""
# On the worker, it also leaves the log of an NCCL that fell back to sockets.
PROGRAM = """
import json, os, ray, socket
ray.init()
@ray.remote(num_gpus=1)
class OnANode:
    def look(self):
        if socket.gethostname() == "n2":
            with open(os.environ["NCCL_DEBUG_FILE"], "w") as log:
                print("NCCL INFO Using network Socket\\nNCCL INFO comm 0x1 rank 1 nRanks 2 nNodes 2", file=log)
        return socket.gethostname(), dict(os.environ)
actors = [OnANode.remote() for _ in range(2)]
print(json.dumps(dict(ray.get([actor.look.remote() for actor in actors]))))
"""
TEXT = 'it\'s $(touch ran) "so"\n'


@pytest.mark.parametrize("auth_mode", ["token", pytest.param("disabled", marks=pytest.mark.soak)])
def test_ray_accepts_the_file_and_its_commands_run_the_job(cluster, auth_mode):
    keys = {"nodes": 2, "gpus_per_node": 1, "cpus_per_node": 1, "rdma": "require", "setup": ["export AT=$HOSTNAME"]}
    cluster.job(command=python(PROGRAM), env={"TEXT": TEXT, "JUDGE_API_KEY": "s3cret"}, **keys)
    assert "2 different host" in cluster("render", "job.yaml", "--ray-up", "--hosts", "n1", expect=2).stderr
    text = cluster("render", "job.yaml", "--ray-up", "--hosts", "n1,n2").stdout
    assert "s3cret" not in text
    subprocess.run([*cluster.prefix, sys.executable, "-c", VALIDATE], input=text, text=True, check=True)
    config, home = yaml.safe_load(text), cluster.folder / "home"
    (home / ".ray").mkdir(parents=True)
    if auth_mode == "token":
        (home / ".ray/auth_token").write_text("a" * 32)
    (home / "ray_bootstrap_config.yaml").write_text(json.dumps(config))
    for remote, local in config["file_mounts"].items():
        (home / remote[2:]).parent.mkdir(parents=True)
        (home / remote[2:]).symlink_to(local)

    def on(node, command, code=0):
        # The autoscaler would look for the workers over SSH.
        command = command.replace("--autoscaling-config=~/ray_bootstrap_config.yaml", "--include-dashboard=false")
        shell = [
            "env",
            f"HOME={home}",
            "RAY_HEAD_IP=n1",
            f"RAY_AUTH_MODE={auth_mode}",
            "JUDGE_API_KEY=of-the-machine",
            f"TMPDIR={NODE_DISK}",
            f"RAY_TMPDIR={NODE_DISK}",
            "bash",
            "-c",
            f"({command}) >out 2>err; echo $?",
        ]
        assert cluster.on(node, *shell).strip() == str(code), (cluster.folder / "err").read_text()
        return [(cluster.folder / name).read_text() for name in ("out", "err")]

    on("n1", " && ".join([*config["setup_commands"], config["head_start_ray_commands"][-1]]))
    start = config["worker_start_ray_commands"][-1]
    assert "secret JUDGE_API_KEY" in on("n2", f"unset JUDGE_API_KEY; {start}", code=1)[1]
    assert (home / config["cluster_synced_files"][0][2:]).exists() == (auth_mode == "disabled")
    ports = "tee /sys/class/infiniband/*/ports/1/state"
    assert "n2: error: the job requires RDMA, but" in on("n2", f"echo 1: DOWN | {ports}; {start}", code=1)[1]
    on("n2", f"echo 4: ACTIVE | {ports}")
    on("n2", start)
    printed, said = on("n1", "bash ~/.rdma-launch/test/job.sh", code=1)
    seen = json.loads(printed.splitlines()[-1])["n2"]
    assert (seen["TEXT"], seen["AT"], seen["NCCL_NET"]) == (TEXT, "n2", "IB") and "mlx5_1" in seen["NCCL_IB_HCA"]
    assert seen["JUDGE_API_KEY"] == "of-the-machine"
    assert "transport: tcp (asked: require): NCCL on n2 reaches other nodes over sockets" in said
