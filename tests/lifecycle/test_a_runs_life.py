"""Random lives of a run, held against "What a run may rely on" in docs/recovery.md.

The commands and the supervisor's decisions are the real code. Slurm, the agents, VERL and the clock are played.
"""

import collections
import contextlib
import itertools
import json
import os
import random
import re
import shlex
import shutil
import tempfile
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import yaml

from rdma_launch.errors import LaunchError
from rdma_launch.job import resume, submit
from rdma_launch.job.load import load_job
from rdma_launch.job.resolve import Target
from rdma_launch.job.resume_point import Request
from rdma_launch.plan import Plan, read_plan
from rdma_launch.protocol import Event, Metrics, Resumed, Saved, VerlFitted
from rdma_launch.run.cancel import cancel, is_cancellable
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.record import ENDED
from rdma_launch.run.status import statuses
from rdma_launch.site_file import Site
from rdma_launch.supervisor.checkpoints import prepare_start
from rdma_launch.supervisor.events import EventRecorder
from rdma_launch.supervisor.lease import Lease, LeaseLost
from rdma_launch.supervisor.main import Supervisor
from rdma_launch.supervisor.outcome import CANCELLED, COMPLETED, OUT_OF_TIME, Outcome
from rdma_launch.supervisor.watchdog import StepTimer
from rdma_launch.verl.checkpoints import FOLDER_KEY, MODE_KEY, PATH_KEY, Checkpoints, step_of
from rdma_launch.verl.fit import fit_checkpoints
from support.checkpoints import save, text_in
from support.played_slurm import LIVE, Job, PlayedSlurm

SECRET = "c2VjcmV0IG9mIHRoZSB1c2Vy"
RATE = "actor_rollout_ref.actor.optim.lr"
EITHER = (False, True)
ANSWERS = ["given"] * 6 + ["lost", "late", "interrupted", "refused"]
MILESTONES = ("went back", "began again", "pruned", "shut out", "refused while live", "completed")
FAULTS = {
    "killed": Outcome.failed("killed", "", cause="killed", transient=True),
    "error": Outcome.failed(f"it printed {SECRET}", "", cause="program-error"),
    "bad node": Outcome.failed("lost n2", "", cause="node-failure", blamed=("n2",)),
    "time limit": OUT_OF_TIME,
}


@dataclass
class Supervision:
    """A job that has taken the run, with its trainer."""

    slurm: PlayedSlurm
    job: Job
    plan: Plan
    lease: Lease
    allocation: Supervisor
    findings: EventRecorder = None
    config: dict = None
    # The steps that have shaped the weights, each by a number that no other step has.
    weights: list = field(default_factory=list)


def event(weight, when=lambda _: True, **choices):
    """Marks what can happen in a life: how likely it is, when it is possible, and the choices for each argument."""

    def marked(method):
        method.weight, method.when, method.choices = weight, when, choices
        return method

    return marked


def is_running(life):
    return life.running


class Life:
    def __init__(self, seed, seen):
        self.random, self.seen, self.history = random.Random(seed), seen, []
        self.top, self.patch = Path(tempfile.mkdtemp()).resolve(), pytest.MonkeyPatch()
        self.folder, self.running, self.skipped_s = RunFolder(self.top / "run"), None, 0.0
        self.numbers = itertools.count(1)
        # What is true, whatever the kit believes.
        self.finished, self.rate, self.must_load = False, "0.1", None
        self.saved, self.trained = {}, set()
        clock = SimpleNamespace(time=self.now, monotonic=self.now, sleep=self.sleep)
        for module in (
            "run.folder",
            "run.queueing",
            "run.cancel",
            "run.status",
            "run.submission",
            "supervisor.lease",
        ):
            self.patch.setattr(f"rdma_launch.{module}.time", clock)
        slurm = SimpleNamespace(run=lambda *given, **more: self.here.run(*given, **more), DEVNULL=None)
        self.patch.setattr("rdma_launch.slurm.commands.subprocess", slurm)
        slurm.TimeoutExpired = TimeoutError
        self.patch.setattr("rdma_launch.supervisor.checkpoints.in_background", lambda work, *it: Mock(done=work(*it)))
        for name in ("main.Clock", "recorder.MetricsPublisher"):
            self.patch.setattr(f"rdma_launch.supervisor.{name}", Mock())
        self.patch.setattr("rdma_launch.job.submit._kit", lambda: b"")
        self.patch.setattr(
            os, "environ", {"XDG_STATE_HOME": str(self.top), "XDG_CONFIG_HOME": str(self.top), "PATH": ""}
        )
        self.patch.chdir(self.top)

    def live(self, length):
        events = [it for it in vars(Life).values() if hasattr(it, "weight")]
        self.happen(Life.submit)
        for _ in range(length):
            possible = [it for it in events if it.when(self)]
            self.happen(*self.random.choices(possible, [it.weight for it in possible]))

    def happen(self, event):
        arguments = {name: self.random.choice(choices) for name, choices in event.choices.items()}
        self.history.append(f"{event.__name__} {arguments}")
        event(self, **arguments)
        self.no_whole_checkpoint_is_lost()
        self.each_step_stands_once()
        self.the_state_is_true()
        self.the_job_shows_what_runs_and_no_secret()

    def close(self):
        if self.running:
            self.running.lease.release()
        self.patch.undo()
        shutil.rmtree(self.top)

    def now(self):
        return time.time() + self.skipped_s

    def sleep(self, seconds):
        self.skipped_s += max(seconds, 1)
        if self.running:
            self.running.lease.renew()
            os.utime(self.folder.heartbeat, (self.now(), self.now()))

    @property
    def status(self):
        return statuses([self.folder])[0]

    def our_jobs(self, states=LIVE):
        jobs = [(slurm, job) for slurm in self.clusters for job in slurm.jobs.values()]
        return [(slurm, job) for slurm, job in jobs if job.text and job.state in states]

    @contextlib.contextmanager
    def command(self, answer="given"):
        """A command of the user's, whose process is gone afterwards."""
        self.here.next_answer, outcome = answer, SimpleNamespace(error=None)
        try:
            yield outcome
        except (LaunchError, KeyboardInterrupt) as error:
            outcome.error = error
        self.here.next_answer = "given"
        self.sleep(200)

    @contextlib.contextmanager
    def inside(self, slurm, job):
        login, self.here = self.here, slurm
        os.environ["SLURM_JOB_ID"] = job.id
        try:
            yield
        finally:
            del os.environ["SLURM_JOB_ID"]
            self.here = login

    # What the user does.

    @event(
        0,
        retries=(0, 9, 9),
        own_save_freq=EITHER,
        own_folder=(False, False, True),
        same_name=EITHER,
        answer=ANSWERS[:-1],
    )
    def submit(self, retries, own_save_freq, own_folder, same_name, answer):
        self.clusters = [PlayedSlurm(name, on_cancel=self.on_cancel) for name in ("a", "a" if same_name else "b")]
        self.here, self.own_save_freq = self.clusters[0], own_save_freq
        verl = {RATE: self.rate, "actor_rollout_ref.model.path": "first"}
        verl.update({"trainer.save_freq": 1} if own_save_freq else {}, **{FOLDER_KEY: "mine"} if own_folder else {})
        job = {"name": "a", "retries": retries, "cpus_per_node": 1, "memory": "1G", "env": {"JUDGE_API_KEY": SECRET}}
        (self.top / "job.yaml").write_text(json.dumps({**job, "verl": verl}))
        with self.command(answer):
            submit.submit(load_job(self.top / "job.yaml"), Target(Site()), self.folder.path)

    @event(
        8,
        lambda it: not it.our_jobs() or it.random.random() < 0.3,
        back=[None, None, None, "scratch", "by option", "by option", "by keys"],
        steps_back=range(3),
        change=[None, RATE, RATE, RATE, "actor_rollout_ref.model.path"],
        answer=ANSWERS,
    )
    def resume(self, back, steps_back, change, answer):
        value = f"0.{next(self.numbers)}1"
        sets = [f"verl.{change}={value}", "verl.trainer.total_training_steps=1000"] if change else []
        whole = Checkpoints(self.folder.checkpoints).whole() or Checkpoints(self.top / "mine").whole() or [1]
        step = whole[max(-1 - steps_back, -len(whole))]
        if back == "by keys":
            sets += [
                f"verl.{MODE_KEY}=resume_path",
                f"verl.{PATH_KEY}={Checkpoints(self.folder.checkpoints).folder(step)}",
            ]
        request = Request(step if back == "by option" else None, back == "scratch")
        before = self.contents()
        with self.command(answer) as outcome:
            resume.resume(resume.plan_resume(self.folder, sets, None, request, Mock()), False, Mock())
        if (
            outcome.error
            and before["run.json"] == self.contents()["run.json"]
            and before["mark"] == self.contents()["mark"]
        ):
            assert self.contents() == before, "a refused resume changed the run"
            if self.running and self.here is not self.running.slurm:
                self.seen["refused while live"] += 1
            return
        assert not self.running, "a live run was resumed"
        self.finished, self.rate = False, value if change == RATE else self.rate
        self.must_load = self.must_load if back is None else 0 if back == "scratch" else step

    def contents(self):
        files = (self.folder.job, self.folder.record, self.folder.plan, self.folder.metrics)
        mark = json.loads(self.folder.submission.read_text())["mark"]
        return {"mark": mark, **{file.name: file.read_bytes() for file in files if file.exists()}}

    @event(1)
    def cancel(self):
        with self.command() as outcome:
            if is_cancellable(self.folder, self.status):
                assert cancel(self.folder)["state"] in ENDED
        if not outcome.error:
            mark = self.contents()["mark"]
            assert not self.running and not any(
                mark in job.text for slurm, job in self.our_jobs() if slurm is self.here
            )

    def on_cancel(self, job):
        assert job.text, "a stranger's job was cancelled"
        if self.running and self.running.job is job:
            self.end_attempt(CANCELLED)

    @event(1)
    def log_in_to_the_other_cluster(self):
        self.here = self.clusters[self.here is self.clusters[0]]

    @event(1, program_is_quicker=EITHER)
    def rename_the_folder(self, program_is_quicker):
        self.folder = RunFolder(self.folder.path.rename(self.top / f"run-{next(self.numbers)}"))
        if self.running:
            if program_is_quicker and not os.path.lexists(self.running.plan.run_dir):
                self.write_checkpoint()
            self.running.lease.follow_move()

    @event(2, lambda it: not it.running, set_back=EITHER)
    def meddle_with_the_tracker(self, set_back):
        own = Checkpoints(self.folder.checkpoints)
        if set_back and len(whole := own.whole()) > 1 and self.status["state"] in ENDED:
            own.tracker.write_text(str(whole[0]))
        elif not set_back:
            for checkpoints in (own, Checkpoints(self.top / "mine")):
                checkpoints.tracker.unlink(missing_ok=True)

    # What Slurm does.

    @event(3, lambda it: any(slurm.on_the_way for slurm in it.clusters))
    def take_a_late_job(self):
        slurm = next(slurm for slurm in self.clusters if slurm.on_the_way)
        slurm.accept(slurm.on_the_way.pop(0))

    @event(0.7, strangers=range(4))
    def lose_the_controllers_state(self, strangers):
        if self.running and self.running.slurm is self.here:
            self.lose_supervisor()
        self.here.lose_state()
        for _ in range(strangers):
            self.here.accept(Job("/home/other/job.sbatch", "/home/other/job.log", state="RUNNING"))

    @event(8, lambda it: it.our_jobs(["PENDING"]), steps=range(5))
    def start_a_job(self, steps):
        slurm, job = self.our_jobs(["PENDING"])[0]
        folder = RunFolder(Path(*shlex.split(re.search(r"^rdma_launch_run=(.*)", job.text, re.MULTILINE)[1])))
        job.state = "FAILED"
        if not folder.record.exists():
            return
        with self.inside(slurm, job):
            try:
                lease = Lease(folder, re.search(r"RDMA_LAUNCH_SUBMISSION=(.*)", job.text)[1], job.id)
            except LeaseLost as loss:
                assert "taken it over" in str(loss)
                self.seen["shut out"] += 1
                return
            assert not self.running, "two jobs write to the run"
            assert not self.finished, "a job that nobody waits for has the run"
            plan, job.state = read_plan(folder.plan), "RUNNING"
            allocation = Supervisor(plan, folder, job.id, lease, Mock(received_at=None))
            self.running = Supervision(slurm, job, plan, lease, allocation)
            self.begin_attempt()
            self.sleep(1)
        self.train(steps, saves=True)

    # What happens to a job that runs.

    def begin_attempt(self):
        it, recorder = self.running, self.running.allocation.recorder
        had = self.newest_weights()
        plan = replace(it.plan, resume_from=prepare_start(it.plan, recorder))
        overrides, settings = fit_checkpoints(plan, plan.verl_overrides, config_of(plan.verl_overrides).get)
        it.config, it.findings = config_of(overrides), EventRecorder(recorder, StepTimer(plan), plan)
        it.findings.on_event(Event(VerlFitted({}, settings, on_v1=True, steps=None)))
        checkpoints = Checkpoints(Path(it.config[FOLDER_KEY]))
        loads = Path(it.config[PATH_KEY]) if it.config[MODE_KEY] == "resume_path" else None
        if it.config[MODE_KEY] == "auto" and checkpoints.tracker.exists():
            loads = checkpoints.folder(int(checkpoints.tracker.read_text()))
        it.weights = json.loads(text_in(loads)) if loads else []
        if loads:
            it.findings.on_event(Event(Resumed(str(loads))))
        assert str(it.config[RATE]) == self.rate
        assert len(it.weights) == (had if self.must_load is None else self.must_load)
        if self.must_load is not None and self.must_load < had:
            self.seen["went back" if self.must_load else "began again"] += 1
        self.must_load = None

    def newest_weights(self):
        """VERL's tracker stands where there is one, and else the newest checkpoint that was saved whole."""
        for checkpoints in (Checkpoints(self.folder.checkpoints), Checkpoints(self.top / "mine")):
            if checkpoints.tracker.exists():
                return int(checkpoints.tracker.read_text())
            if steps := [step_of(file.parent) for file in checkpoints.path.glob("global_step_*/data.pt")]:
                return max(steps)
        return 0

    @event(4, is_running, steps=range(1, 5), saves=EITHER)
    def train(self, steps, saves):
        for _ in range(steps):
            self.step()
            if saves:
                self.running.findings.on_event(Event(Saved(self.write_checkpoint(), self.running.config[FOLDER_KEY])))
                self.no_whole_checkpoint_is_lost()

    def step(self):
        it = self.running
        it.weights.append(number := next(self.numbers))
        self.trained.add(number)
        line = json.dumps({"step": len(it.weights), "data": {"critic/score/mean": number}})
        it.findings.on_event(Event(Metrics(line.encode()), "n1"))
        assert [row["reward"] for row in self.rows()] == it.weights, "the metrics are not those of these weights"

    def write_checkpoint(self, cut_off=False):
        it = self.running
        if it.weights and it.weights[-1] not in self.saved:
            save(Path(it.config[FOLDER_KEY]), len(it.weights), text=json.dumps(it.weights), cut_off=cut_off)
            if not cut_off:
                self.saved[it.weights[-1]] = len(it.weights)
        return len(it.weights) or None

    @event(5, is_running, fault=[*FAULTS, "dead head", "dead head, requeued"], while_saving=EITHER, answer=ANSWERS)
    def fail(self, fault, while_saving, answer):
        it = self.running
        if while_saving:
            self.step()
            self.write_checkpoint(cut_off=True)
        if fault in FAULTS:
            it.slurm.next_answer = answer if answer != "interrupted" else "given"
            self.end_attempt(FAULTS[fault])
            it.slurm.next_answer = "given"
            self.sleep(200)
        else:
            self.lose_supervisor()
            it.job.state = "PENDING" if "requeued" in fault else "NODE_FAIL"

    @event(1.5, is_running, disk_has_room=(True, True, False))
    def finish(self, disk_has_room):
        self.train(1, saves=True)
        if not disk_has_room:
            self.running.allocation.recorder.disk.write(Mock(side_effect=OSError(5, "Input/output error")), size=1)
        self.finished = disk_has_room
        self.seen["completed"] += disk_has_room
        self.running.findings.checkpoints.finish(completed=True)
        self.end_attempt(COMPLETED)

    def end_attempt(self, outcome):
        it, self.running = self.running, None
        with self.inside(it.slurm, it.job):
            exit_code = it.allocation.conclude(outcome, it.findings.checkpoints.saved)
            if exit_code is None:
                self.running = it
                self.begin_attempt()
            elif it.job.state == "RUNNING":
                it.job.state = "FAILED" if exit_code else "COMPLETED"

    def lose_supervisor(self):
        it, self.running = self.running, None
        it.lease._open.close()

    # The rules.

    def rows(self):
        lines = self.folder.metrics.read_text().splitlines() if self.folder.metrics.exists() else []
        return list(map(json.loads, lines))

    def no_whole_checkpoint_is_lost(self):
        files = [*self.folder.path.rglob("data.pt"), *self.top.glob("mine/*/data.pt")]
        there = {json.loads(text_in(file.parent))[-1] for file in files}
        for number in self.saved.keys() - there:
            if (step := self.saved[number]) is not None:
                assert not self.own_save_freq and not (self.top / "mine").exists(), f"the user's step {step} is gone"
                assert len([it for it in Checkpoints(self.folder.checkpoints).whole() if it > step]) >= 2
                self.saved[number] = None
                self.seen["pruned"] += 1

    def each_step_stands_once(self):
        rows = self.rows()
        assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
        assert {row["reward"] for row in rows} <= self.trained

    def the_state_is_true(self):
        status = self.status
        assert (status["state"] == "completed") == self.finished
        assert status["state"] == "running" or not self.running
        assert status["state"] != "running" or self.running or status["warning"]
        assert [it for it in self.top.glob("run*") if not it.is_symlink()] == [self.folder.path], "the run is split"

    def the_job_shows_what_runs_and_no_secret(self):
        assert str(yaml.load(self.folder.job.read_text(), yaml.CSafeLoader)["verl"][RATE]) == self.rate
        records = [*self.folder.path.glob("*.*"), *self.folder.path.glob("submitted/*")]
        assert SECRET not in json.dumps(self.status) and not any(SECRET.encode() in it.read_bytes() for it in records)


def config_of(overrides):
    """Returns what Hydra would make of these plain overrides."""
    stated = {key: yaml.load(text.partition("=")[2], yaml.CSafeLoader) for key, text in overrides.items()}
    return {MODE_KEY: "auto", PATH_KEY: None, **stated}


@pytest.mark.parametrize(
    "seeds", [range(40), pytest.param(range(40, 2000), marks=pytest.mark.soak)], ids=["few", "many"]
)
@pytest.mark.timeout(3600)
def test_a_run_keeps_its_promises_through_any_life(seeds):
    seen = collections.Counter()
    for seed in seeds:
        with contextlib.closing(Life(seed, seen)) as life:
            try:
                life.live(40)
            except Exception as error:
                raise AssertionError("\n".join([f"in the life of seed {seed}:", *life.history])) from error
    # Lives that never got this far would prove nothing.
    assert {name for name, count in seen.items() if count >= 3} == set(MILESTONES)
