"""Going on from a checkpoint: with VERL's own checkpoint manager and torchdata's loader, and then in whole runs."""

import json
import re
from types import SimpleNamespace

import pytest

from rdma_launch.protocol import Remark, Steps, read_event
from rdma_launch.verl_plugin import patches, training_loop
from support.programs import largest_move, write_program
from support.stacks import python_with

pytestmark = [pytest.mark.verl, pytest.mark.timeout(900)]

STEPS = "--set=verl.trainer.total_training_steps"
ACTOR = "--set=verl.actor_rollout_ref.actor"


@pytest.fixture
def events(monkeypatch, tmp_path):
    (file := tmp_path / "events").touch()
    monkeypatch.setenv("RDMA_LAUNCH_EVENTS_FILE", str(file))
    return lambda: [read_event(line) for line in file.read_bytes().splitlines()]


@pytest.fixture
def train(monkeypatch, tmp_path, events):
    """Returns a function that trains one weight with VERL's optimizer and schedule, and gives each step's change."""
    import torch
    from verl.utils.checkpoint import fsdp_checkpoint_manager as module
    from verl.workers.config import FSDPOptimizerConfig
    from verl.workers.config.optimizer import build_optimizer
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

    monkeypatch.setattr(module.FSDPCheckpointManager, "load_checkpoint", module.FSDPCheckpointManager.load_checkpoint)
    patches._keep_fsdp_settings(module)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)

    def train(steps, resumes=False, **settings):
        model = torch.nn.Linear(1, 1, bias=False, dtype=torch.float64)
        torch.nn.init.ones_(model.weight)
        config = FSDPOptimizerConfig(**{"lr": 0.01, "weight_decay": 0.0, "total_training_steps": 4, **settings})
        optimizer = build_optimizer(model.parameters(), config)
        scheduler = FSDPEngine._build_lr_scheduler(SimpleNamespace(optimizer_config=config, rank=1), optimizer)
        if resumes:
            module.FSDPCheckpointManager(model, optimizer, scheduler).load_checkpoint(str(tmp_path))
        changes = []
        for _ in range(steps):
            # With a steady gradient, Adam moves a weight by just its rate.
            before, model.weight.grad = model.weight.item(), torch.ones_like(model.weight)
            optimizer.step()
            scheduler.step()
            changes.append(before - model.weight.item())
        if not resumes:
            states = model.state_dict(), optimizer.state_dict(), {"lr_scheduler": scheduler.state_dict()}
            for name, state in zip(("model", "optim", "extra_state"), states, strict=True):
                torch.save(state, tmp_path / f"{name}_world_size_1_rank_0.pt")
        return changes

    yield train
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        ({"lr": 1e-6}, [1e-6, 1e-6]),
        ({"lr_warmup_steps": 4}, [0.005, 0.0075]),
        ({"lr": 0.1, "lr_scheduler_type": "cosine"}, [0.05, 0.1 * (1 - 0.5**0.5) / 2]),
        ({"weight_decay": 1.0}, [0.01 + 0.0098, 0.01 + 0.009602]),
        ({"override_optimizer_config": {"eps": 1.0}}, [0.005, 0.005]),
        ({"betas": (0.0, 0.999)}, [0.01, 0.01]),
    ],
)
def test_the_jobs_settings_move_the_weights_from_the_first_step_on(train, events, settings, wanted):
    train(2)
    assert train(2, resumes=True, **settings) == pytest.approx(wanted, rel=1e-5)
    assert len(events()) == 1


def test_an_unchanged_resume_trains_as_if_there_had_been_none(train, events):
    schedule = {"lr_scheduler_type": "cosine", "lr_warmup_steps": 1, "weight_decay": 0.1, "betas": [0.8, 0.9]}
    whole = train(4, **schedule)
    assert train(2, **schedule) + train(2, resumes=True, **schedule) == whole and events() == []


def test_a_schedule_that_ended_at_0_goes_on_once_the_run_is_longer(train):
    train(4, lr_scheduler_type="cosine")
    assert train(1, resumes=True, lr_scheduler_type="cosine", total_training_steps=8) == pytest.approx([0.005])


def test_a_setting_that_the_saved_state_does_not_fit_is_refused(train, events):
    train(1)
    with pytest.raises(ValueError, match="amsgrad"):
        train(1, resumes=True, override_optimizer_config={"amsgrad": True})
    assert "amsgrad" in events()[-1].reason


class Trainer:
    """Has the loop of VERL 0.7's PPO trainer and of every SFT trainer, with the real loader and sampler."""

    def __init__(self, state=None, step=0, rows=8, batch=2, workers=0, epochs=3, steps=None, **data):
        from omegaconf import OmegaConf
        from torchdata.stateful_dataloader import StatefulDataLoader
        from verl.trainer.ppo.utils import create_rl_sampler

        data = {"shuffle": True, "seed": 1, "train_files": "a", **data}
        self.config = OmegaConf.create(
            {"data": data, "trainer": {"total_epochs": epochs, "total_training_steps": steps}}
        )
        sampler = create_rl_sampler(self.config.data, range(rows))
        loader = StatefulDataLoader(range(rows), batch, sampler=sampler, drop_last=True, num_workers=workers)
        self.train_dataloader, self.step, self.states = loader, step, {}
        self.total_training_steps = steps or epochs * len(loader)
        loop = training_loop.EpochLoop(self, Trainer, len(loader))
        loader.load_state_dict(state or {})
        loop.begin(step)

    def fit(self):
        batches, loader = [], self.train_dataloader
        for _ in range(self.step // len(loader), self.config.trainer.total_epochs):
            for batch in loader:
                self.step += 1
                batches.append(batch.tolist())
                self.states[self.step] = loader.state_dict()
                if self.step >= self.total_training_steps:
                    return batches
        return batches


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, range(1, 13)), ({"rows": 9, "shuffle": False}, [4, 5]), ({"steps": 6}, [4, 6]), ({"workers": 1}, [3, 4])],
)
def test_a_retry_from_any_step_trains_just_the_batches_that_were_left(events, settings, steps):
    first = Trainer(**settings)
    batches = first.fit()
    for step in steps:
        assert Trainer(first.states[step], step, **settings).fit() == batches[step:]
        assert events()[-1] == Steps(after=step, last=len(batches))
    assert not any(isinstance(it, Remark) for it in events())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"seed": 2}),
        ({"workers": 1}, {"workers": 1, "seed": None}),
        ({}, {"shuffle": False}),
        ({"shuffle": False}, {}),
        ({}, {"train_files": "b", "rows": 12}),
        ({}, {"rows": 4}),
    ],
)
def test_another_order_or_other_data_starts_from_its_beginning(events, before, after):
    first = Trainer(**before)
    first.fit()
    wanted = Trainer(**after).fit()
    assert Trainer(first.states[3], 3, **after).fit()[:2] == wanted[:2]
    assert events()[-2].text.startswith("the data starts from its beginning")


def test_data_that_has_only_moved_keeps_its_position(events):
    first = Trainer()
    batches = first.fit()
    assert Trainer(first.states[3], 3, train_files="b").fit() == batches[3:]


def test_another_batch_size_still_reaches_the_last_step(events):
    first = Trainer(batch=4)
    batches = first.fit()
    rest = Trainer(first.states[1], 1, batch=1, epochs=1, steps=8).fit()
    assert len(rest) == 7 and [it[0] for it in rest[:4]] == batches[1]


def test_a_last_step_beyond_the_jobs_epochs_is_refused(events):
    with pytest.raises(ValueError, match="would end the run at step 8"):
        Trainer(epochs=2, steps=9)
    assert events()[0].fix.endswith("`trainer.total_epochs` to 3.")


@pytest.mark.soak
def test_a_run_that_its_epochs_ended_trains_on_at_new_rates_through_a_fault(offline):
    offline("init")
    job = offline.folder / "job.yaml"
    job.write_text(job.read_text().replace("total_training_steps: 12", "total_epochs: 1"))
    keys = ["algorithm.adv_estimator=gae", "critic.model.path=./data/toy/model", "critic.fsdp.use_torch_compile=false"]
    keys += ["critic.optim.lr=1e-2", "data.train_max_samples=16"]
    fault = "assert os.environ['RDMA_LAUNCH_ATTEMPT'] != '2'"
    (offline.folder / "reward.py").write_text(
        f"import os\ndef compute_score(solution_str, **_):\n    {fault}\n    return solution_str.count('yes') / 4\n"
    )
    run = offline.submit("--local", *(f"--set=verl.{it}" for it in keys))
    assert "total_training_steps=N, with N above 2" in offline("resume", "run", expect=1).stderr
    assert "nothing is left" in offline("resume", "run", f"{ACTOR}.optim.lr=1e-6", expect=1).stderr
    rates = [f"{ACTOR}.optim.lr=1e-6", "--set=verl.critic.optim.lr=1e-4", "--set=verl.trainer.save_freq=1"]
    offline("resume", "run", f"{STEPS}=5", *rates, expect=1)
    offline("resume", "run")
    assert [(it["step"], it["attempt"]) for it in run.metrics] == [(1, 1), (2, 1), (3, 3), (4, 3), (5, 3)]
    for step in (3, 5):
        assert 0.5e-6 < largest_move(run, "actor", step) < 2e-6 and 0.5e-4 < largest_move(run, "critic", step) < 2e-4


# As DAPO does when it filters, this loop takes two batches for each step.
DROPS_BATCHES = """
import hydra
from verl.trainer import main_ppo_v0
from verl.trainer.main_ppo import run_ppo
from verl.trainer.ppo.ray_trainer import RayPPOTrainer


class Halved:
    def __init__(self, loader):
        self.loader = loader

    def __getattr__(self, name):
        return getattr(self.loader, name)

    def __len__(self):
        return len(self.loader)

    def __iter__(self):
        return (batch for number, batch in enumerate(self.loader) if number % 2)


class Trainer(RayPPOTrainer):
    own_loop = RayPPOTrainer.fit

    def fit(self):
        self.train_dataloader = Halved(self.train_dataloader)
        self.own_loop()


@hydra.main(config_path="config", config_name="mine", version_base=None)
def main(config):
    main_ppo_v0.RayPPOTrainer = Trainer
    run_ppo(config, main_ppo_v0.TaskRunner)


main()
"""


@pytest.mark.soak
def test_a_loop_that_ends_with_its_data_leaves_its_last_step(offline):
    offline("init")
    write_program(offline.folder, program=DROPS_BATCHES)
    sets = [f"{STEPS}=null", "--set=verl.trainer.total_epochs=1", "--set=verl.data.train_max_samples=32"]
    run = offline.submit("--local", "--set=entry=mine.main", *sets)
    assert [it["step"] for it in run.metrics] == [1, 2]
    assert [it.name for it in run.path.glob("checkpoints/global_*")] == ["global_step_2"]


@pytest.mark.soak
def test_an_older_release_goes_on_from_an_epochs_end_and_trains_no_step_too_many(offline):
    offline("init")
    job = offline.folder / "job.yaml"
    job.write_text(re.sub(r"  transfer_queue.*\n", "", job.read_text()))
    layers = "actor_rollout_ref.actor.fsdp_config.wrap_policy.transformer_layer_cls_to_wrap=[LlamaDecoderLayer]"
    sets = [f"--set=python={python_with('verl==0.7.1', no_deps=True)}", f"--set=verl.+{layers}", f"{STEPS}=null"]
    run = offline.submit("--local", *sets, "--set=verl.trainer.total_epochs=1", "--set=verl.data.train_max_samples=16")
    offline("resume", "run", f"{STEPS}=3", "--set=verl.trainer.total_epochs=2", f"{ACTOR}.optim.lr=1e-6")
    assert [it["step"] for it in run.metrics] == [1, 2, 3] and 0.3e-6 < largest_move(run, "actor", 3) < 2e-6
    # As if the attempt had been lost between its last checkpoint and its exit.
    (run.path / "run.json").write_text(json.dumps({**run.record, "state": "failed", "exit_code": 1}))
    offline("resume", "run")
    assert [it["step"] for it in run.metrics] == [1, 2, 3] and run.record["state"] == "completed"


@pytest.mark.soak
def test_two_runs_with_full_determinism_agree_in_every_bit(offline):
    offline("init")
    keys = ["actor_rollout_ref.rollout.full_determinism=true", "trainer.use_v1=false", "trainer.total_training_steps=4"]
    sets = [f"{ACTOR}.fsdp_config.full_determinism=true", *(f"--set=verl.{it}" for it in keys)]
    runs = [offline.submit("--local", *sets, name=name) for name in "ab"]
    first, second = ([(it["reward"], it["verl"]["actor/grad_norm"]) for it in run.metrics] for run in runs)
    assert first == second and all(norm > 0 for _, norm in first)
