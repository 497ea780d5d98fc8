import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings

from rdma_launch.errors import InputError
from rdma_launch.job.resolve import Target, resolve, run_folder_for
from rdma_launch.run.folder import RunFolder
from rdma_launch.site_file import Site
from rdma_launch.slurm.nodes import NodeShape
from support.texts import TEXT

FOLDER = RunFolder(Path("/runs/x"))
DGX = NodeShape(cpus=224, memory_mib=2000 * 1024, gpus=8)
COMMAND = "name: x\ncommand: [a]\n"


@pytest.fixture
def resolved(load):
    return lambda text, site=None, shapes=(): resolve(load(text), FOLDER, Target(site or Site(), shapes=shapes))


def test_the_directives(resolved):
    job = "nodes: 8\ngpus_per_node: 8\ntime: 4:00:00\npartition: gpu\naccount: a\nqos: q\n"
    script = resolved(COMMAND + job + "sbatch: {constraint: a100|h100, no_requeue: true, hold: false}").script
    assert script.partition("\n\n")[0].splitlines() == [
        "#!/bin/bash",
        "#SBATCH --job-name=x",
        "#SBATCH --nodes=8",
        "#SBATCH --ntasks-per-node=1",
        "#SBATCH --gpus-per-node=8",
        "#SBATCH --cpus-per-task=64",
        "#SBATCH --mem=512G",
        "#SBATCH --time=4:00:00",
        "#SBATCH --partition=gpu",
        "#SBATCH --account=a",
        "#SBATCH --qos=q",
        "#SBATCH --output=/runs/x/job.log",
        "#SBATCH --open-mode=append",
        '#SBATCH --constraint="a100|h100"',
        "#SBATCH --no-requeue",
    ]


@pytest.mark.parametrize(
    ("keys", "context", "cpus", "memory"),
    [
        ("gpus_per_node: 2", {}, "16", "128G"),
        ("gpus_per_node: 2", {"shapes": [DGX]}, "56", "500G"),
        ("gpus_per_node: 8", {"shapes": [DGX, NodeShape(16, 1024, 4)]}, "224", "2000G"),
        ("gpus_per_node: 1", {"shapes": [DGX, NodeShape(16, 4096, 4)]}, "4", "1G"),
        ("gpus_per_node: 2", {"shapes": [DGX], "site": Site(cpus_per_gpu=3, memory_per_gpu_mib=100)}, "6", "200M"),
        ("gpus_per_node: 2\ncpus_per_node: 5\nmemory: 1.5GB", {}, "5", "1536M"),
        ("gpus_per_node: 2\nsbatch: {exclusive: true}", {}, None, "0"),
        ("gpus_per_node: 2\nsbatch: {cpus-per-gpu: 2, mem-per-cpu: 1G}", {}, None, None),
        ("gpus_per_node: 2\nsbatch: {mem: false}", {}, "16", None),
        ("gpus_per_node: 9", {"shapes": [DGX]}, None, None),
        ("gpus_per_node: 0", {"shapes": [NodeShape(1, 1, 0)]}, "1", None),
    ],
)
def test_unset_cpus_and_memory_follow_the_gpus(resolved, keys, context, cpus, memory):
    options = resolved(COMMAND + keys, **context).options
    assert (options.get("cpus-per-task"), options.get("mem")) == (cpus, memory)


def test_gres_takes_the_place_of_our_gpu_option(resolved):
    options = resolved(COMMAND + "gpus_per_node: 2\nsbatch: {gres: 'gpu:a100:2'}").options
    assert options["gres"] == "gpu:a100:2" and "gpus-per-node" not in options
    assert resolved(COMMAND + "gpus_per_node: 2\ngpu_type: a100").options["gpus-per-node"] == "a100:2"


def test_what_the_launcher_fills_in(resolved):
    plan = resolved("name: x\nnodes: 4\ngpus_per_node: 8\nverl: {data.seed: 1}").plan
    assert plan.command[1:3] == ["-m", "verl.trainer.main_ppo"]
    assert set(plan.command[3:]) == {
        "++trainer.checkpoint_callback_class='rdma_launch.verl_plugin.entry.Entry'",
        "++rdma_launch.reward_transport='auto'",
        "++rdma_launch.require_rdma=False",
        "++rdma_launch.callback=null",
        "data.seed=1",
        "trainer.nnodes=4",
        "trainer.save_freq=1000000000",
        "trainer.n_gpus_per_node=8",
        "trainer.default_local_dir='/runs/x/checkpoints'",
        "trainer.experiment_name='x'",
        "trainer.logger=['console','file']",
        "actor_rollout_ref.rollout.name='vllm'",
        "hydra.run.dir='/runs/x/hydra'",
    }
    assert (plan.verl_plugin, plan.ray_gpus, plan.ray_min_cpus) == (False, 8, 34)


def test_the_users_keys_win(resolved):
    command = resolved("name: x\nverl: {trainer.default_local_dir: /mine, critic.strategy: fsdp}").plan.command
    assert [word for word in command if "local_dir" in word or "critic.strategy" in word] == [
        "critic.strategy='fsdp'",
        "trainer.default_local_dir='/mine'",
    ]


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [("wandb", "['wandb','file']"), ("[file, console]", "['file','console']"), ("[]", "['file']")],
)
def test_our_logger_is_added_to_the_users(resolved, typed, wanted):
    assert f"trainer.logger={wanted}" in resolved(f"name: x\nverl: {{trainer.logger: {typed}}}").plan.command


@pytest.mark.parametrize(
    ("keys", "cpus"),
    [
        ("verl: {a: 1}", 6),
        ("verl: {trainer.n_gpus_per_node: 2, transfer_queue.backend.SimpleStorage.num_data_storage_units: 20}", 28),
        ("gpus_per_node: 4\ncommand: [python, -m, verl.trainer.main_ppo]", 22),
        ("gpus_per_node: 4\ncommand: [python, mine.py, trainer.nnodes=1]", 22),
        ("gpus_per_node: 4\ncommand: [python, mine.py]", 0),
    ],
)
def test_ray_has_room_for_verls_actors(resolved, keys, cpus):
    assert resolved(f"name: x\n{keys}").plan.ray_min_cpus == cpus


def test_secrets_stay_out_of_the_script(resolved):
    assert "hunter2" not in resolved(COMMAND + "env: {WANDB_API_KEY: hunter2}").script


def test_python_is_relative_to_the_job_file(resolved, tmp_path):
    assert f"PYTHON={tmp_path}/env/bin/python\n" in resolved(COMMAND + "python: env/bin/python").script
    assert "PYTHON=/site/python\n" in resolved(COMMAND, Site(python="/site/python")).script


@settings(max_examples=40)
@given(TEXT)
def test_set_up_text_adds_no_directive_and_cannot_break_the_script(resolved, text):
    script = resolved(json.dumps({"name": "x", "command": ["a"], "setup": [text, f"{text}\n#SBATCH --uid=0"]})).script
    assert not any(line.startswith("#SBATCH") for line in script.partition("\n\n")[2].split("\n"))
    assert subprocess.run(["bash", "-n"], input=script.encode()).returncode == 0


@given(TEXT)
def test_a_name_cannot_move_the_run_folder(name):
    assert run_folder_for(f"../{name}", None).path.parent == Path.cwd() / "runs"


@pytest.mark.parametrize("path", ["a\nb", "a\\b"])
def test_a_run_folder_that_slurm_cannot_carry(path):
    with pytest.raises(InputError, match="cannot carry"):
        run_folder_for("x", Path(path))


@pytest.mark.parametrize(
    ("keys", "wanted"),
    [
        ("{}", ["trainer.save_freq=10"]),
        ("{trainer: {save_freq: 3}}", ["trainer.save_freq=3"]),
        ("{trainer.checkpoint_callback_class: my.Own}", ["++rdma_launch.callback='my.Own'"]),
    ],
)
def test_retries_turn_checkpoints_and_requeueing_on(resolved, keys, wanted):
    job = resolved(f"name: x\nretries: 1\nverl: {keys}")
    assert set(wanted) <= set(job.plan.command) and "#SBATCH --requeue\n" in job.script
