import pytest

from rdma_launch.errors import InputError
from rdma_launch.job.checks import key_problems
from rdma_launch.job.resolve import Target, resolve
from rdma_launch.run.folder import RunFolder
from rdma_launch.site_file import Site


@pytest.mark.parametrize(
    ("keys", "arguments"),
    [
        ("", "-m verl.trainer.main_ppo"),
        ("entry: recipe.dapo.main_dapo", "-m recipe.dapo.main_dapo"),
        ("entry: src/main.py", "JOB/src/main.py"),
        ("config: ppo_megatron_trainer", "-m verl.trainer.main_ppo --config-name=ppo_megatron_trainer"),
        ("config: ppo_megatron_trainer.yaml", "-m verl.trainer.main_ppo --config-name=ppo_megatron_trainer"),
        ("config: trials/small", "-m verl.trainer.main_ppo --config-name=trials/small"),
        ("config: beside.yaml", "-m verl.trainer.main_ppo --config-path=JOB --config-name=beside"),
        ("entry: a.b\nconfig: conf/mine.yaml", "-m a.b --config-path=JOB/conf --config-name=mine"),
        ("runner: torchrun\nentry: verl.trainer.sft_trainer", "-m rdma_launch.verl_plugin.sft"),
    ],
)
def test_the_program_and_its_config_become_arguments(load, tmp_path, keys, arguments):
    (tmp_path / "beside.yaml").touch()
    program = load(f"name: a\nverl: {{}}\n{keys}").verl_job.program
    assert program.arguments == arguments.replace("JOB", str(tmp_path)).split()


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ("verl: {}\nentry: python -m a.b", "Name a module"),
        ("verl: {}\nentry: train.sh/", "Name a module"),
        ("verl: {}\nentry: -c", "only the module"),
        ("verl: {}\nconfig: mine.yml", "only files that end in .yaml"),
        ("verl: {}\nconfig: --config-name=a", "a config's name"),
        ("entry: a.b", "verl: {}"),
        ("command: [a]\nconfig: b", "run as it is"),
    ],
)
def test_what_is_no_program_is_refused(load, keys, said):
    with pytest.raises(InputError) as refusal:
        load(f"name: a\n{keys}")
    (problem,) = refusal.value.problems
    assert said in problem.fix and problem.line


def test_the_launcher_reads_pools_and_the_rollout_from_a_config_file(load, tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "defaults: [ppo_trainer]\nrollout: {nnodes: 1, n_gpus_per_node: 4}\ntrainer: {nnodes: 9}\n"
        "actor_rollout_ref: {rollout: {name: sglang}}"
    )
    job = load("name: a\nnodes: 3\ngpus_per_node: 4\nconfig: mine.yaml\nverl: {}")
    texts = resolve(job, RunFolder(tmp_path), Target(Site())).plan.verl_overrides
    assert texts["trainer.nnodes"] == "trainer.nnodes=2" and "actor_rollout_ref.rollout.name" not in texts


def test_a_missing_file_is_named_where_the_jobs_python_is_out_of_reach(load):
    job = load("name: a\npython: /no/python\nentry: mian.py\nverl: {}")
    assert any("mian.py does not exist" in it.message for it in key_problems(job, Target(Site())))
