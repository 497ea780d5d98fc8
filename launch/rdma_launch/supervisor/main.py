"""What the batch script calls: `python kit.zip RUN_DIR [--setup-failed CODE | --no-python PATH]`."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NoReturn, TypeVar

from rdma_launch.errors import LaunchError, name_some
from rdma_launch.plan import SHELL_STATE_VARIABLE, Plan, read_plan
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.queueing import Unanswered, queue_again
from rdma_launch.run.record import ENDED, RESUME
from rdma_launch.run.submission import MARK_VARIABLE
from rdma_launch.slurm.allocation import in_borrowed_allocation, own_job_id
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.queue import may_requeue, requeue
from rdma_launch.supervisor.attempt import Attempt
from rdma_launch.supervisor.checkpoints import prepare_start
from rdma_launch.supervisor.deadline import Clock, StopSignal
from rdma_launch.supervisor.failure import Diagnosis, results_lost
from rdma_launch.supervisor.lease import Lease, LeaseLost
from rdma_launch.supervisor.outcome import CANCELLED, COMPLETED, HERE, REQUEUE, NextAttempt, Outcome, next_attempt
from rdma_launch.supervisor.recorder import RunRecorder
from rdma_launch.util.processes import adopt_orphans, in_background, kill_descendants, raise_soft_limits
from rdma_launch.verl.checkpoints import changed_since

_Result = TypeVar("_Result")
# Long enough for a controller to restart, or for its backup to take over.
_CONTROLLER_PATIENCE_S = 180
_OF_THIS_ALLOCATION = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


def main(arguments: list[str]) -> int:
    """Take the lease on the run folder, make the attempts, and return the job's exit code."""
    folder = RunFolder(Path(arguments[0]))
    job_id = None if read_plan(folder.plan).local else own_job_id()
    try:
        lease = Lease(folder, os.environ.pop(MARK_VARIABLE, None), job_id)
    except LeaseLost as loss:
        _leave(loss)
    in_background(lease.keep, _leave)
    adopt_orphans()
    raise_soft_limits()
    # Read again, since the lease may have had to wait for NFS to show what `resume` wrote.
    plan = read_plan(folder.plan)
    return Supervisor(plan, folder, job_id, lease, StopSignal(folder.job_log, plan.local)).run(arguments[1:])


def _leave(loss: LeaseLost) -> NoReturn:
    """End at once, with the record untouched. The agents stop when their connection closes."""
    with contextlib.suppress(OSError):
        print(
            f"{time.strftime('%H:%M:%S')} job {own_job_id() or os.getpid()} stops: {loss.problems[0].message}",
            flush=True,
        )
    os._exit(1)


class Supervisor:
    """Makes the attempts of one Slurm job or local process, and decides what follows each."""

    def __init__(self, plan: Plan, folder: RunFolder, job_id: str | None, lease: Lease, stop: StopSignal) -> None:
        self._plan, self._folder, self._lease, self._stop = plan, folder, lease, stop
        self._begin(RunRecorder(folder, job_id, plan.nodes))
        self._requeuer = Requeuer(plan, folder, self.recorder.warn)
        self._clock = Clock(plan)
        lease.on_move = self._on_move

    def run(self, script_failure: list[str]) -> int:
        """Make attempts until the run ends or leaves this allocation. `script_failure` says that none can start."""
        while True:
            outcome, saved = (self._script_failed(*script_failure), False) if script_failure else self._attempt()
            if (exit_code := self.conclude(outcome, saved)) is not None:
                return exit_code

    def conclude(self, outcome: Outcome, saved: bool) -> int | None:
        """Put an attempt's end on record. Return the job's exit code, or None if the next attempt is made here."""
        if outcome is COMPLETED:
            loss = self.recorder.disk.drain(self._plan.silence_timeout_s, lambda: bool(self._stop.received_at))
            outcome = results_lost(loss) if loss else outcome
        self._diagnosis.put_on_record(outcome)
        following = next_attempt(self._plan, outcome, self.recorder.recovery, saved)
        self.recorder.recovery["rdma_errors"] += outcome.rdma_error
        if following is None:
            self.recorder.finish(outcome)
            self._lease.release()
            if outcome.state in ENDED and not outcome.interrupted:
                self._lease.remove_link()
            return outcome.exit_code
        self._announce(outcome, following)
        if following.how != HERE:
            self._lease.release()
            self._hand_over(outcome, following)
            return outcome.exit_code
        self._begin(self.recorder.of_next_attempt())
        return None

    def _begin(self, recorder: RunRecorder) -> None:
        self.recorder, self._diagnosis = recorder, Diagnosis(self._plan, recorder, self._stop)
        recorder.disk.before_writing = self._follow_move

    def _follow_move(self) -> None:
        try:
            self._lease.follow_move()
        except LeaseLost as loss:
            _leave(loss)

    def _on_move(self, text: str) -> None:
        self.recorder.say(text)
        self.recorder.note()

    def _script_failed(self, how: str, detail: str) -> Outcome:
        if how == "--no-python":
            fix = "Set `python` to an environment that the nodes can see."
            return Outcome.failed(f"{os.uname().nodename} has no {detail}", fix, 127)
        failure = Outcome.failed(f"`setup` ended the script with code {detail}", "See `logs --job`.", int(detail) or 1)
        return self._stop.outcome() if failure.exit_code > 128 else failure

    def _attempt(self) -> tuple[Outcome, bool]:
        """Run one attempt. Return its outcome, and whether it saved a new checkpoint."""
        started = time.time()
        try:
            plan = replace(self._plan, resume_from=prepare_start(self._plan, self.recorder))
            attempt = Attempt(plan, self.recorder, self._clock, self._stop, self._diagnosis)
            outcome, seen = attempt.run(), attempt.seen
            seen.checkpoints.finish(outcome is COMPLETED)
            own_way = not self._plan.verl and (seen.paused or changed_since(self._folder.checkpoints, started))
            return outcome, seen.checkpoints.saved or own_way
        except LaunchError as error:
            return Outcome.failed(error.problems[0].message, error.problems[0].fix), False
        except Exception as error:
            traceback.print_exc()
            return Outcome.failed(f"the supervisor failed: {error}", "See `logs --job`."), False
        finally:
            kill_descendants()

    def _announce(self, outcome: Outcome, following: NextAttempt) -> None:
        recovery = self.recorder.recovery
        recovery["used"] += following.spends_a_retry
        recovery["tcp_because"] = following.tcp_because or recovery["tcp_because"]
        avoid = (
            [] if following.how == HERE else [node for node in outcome.blamed if node not in recovery["excluded_nodes"]]
        )
        recovery["excluded_nodes"] += avoid
        self.recorder.finish(
            replace(outcome, state="running" if following.how == HERE else "pending", interrupted=False)
        )
        cost = f"retry {recovery['used']} of {self._plan.retries}" if following.spends_a_retry else "no retry is spent"
        where = "in this allocation" if following.how == HERE else "through the queue"
        self.recorder.say(f"going on {where}{f', without {name_some(avoid)}' if avoid else ''} ({cost})")

    def _hand_over(self, outcome: Outcome, following: NextAttempt) -> None:
        if self._stop.received_at and self._stop.outcome() is CANCELLED:
            self.recorder.finish(CANCELLED)  # Slurm would requeue even a cancelled job.
            return
        try:
            if following.how == REQUEUE:
                self._requeuer.requeue()
            elif not (outcome.interrupted and self._requeuer.slurm_requeues()):
                job_id = self._requeuer.resubmit(self.recorder.recovery["excluded_nodes"])
                self.recorder.say(f"the run goes on as job {job_id}")
        except Unanswered as error:
            self.recorder.warn(error.problems[0].message)  # The record may be the new job's by now.
        except (LaunchError, OSError) as error:
            said = error.problems[0].message if isinstance(error, LaunchError) else error
            reason = f"{outcome.reason}, and it could not be queued again ({said})"
            self.recorder.finish(replace(outcome, reason=reason, fix=RESUME, interrupted=True))


class Requeuer:
    """Hands a run back to Slurm for its next attempt."""

    def __init__(self, plan: Plan, folder: RunFolder, warn: Callable[[str], None]) -> None:
        self._plan, self._folder, self._warn = plan, folder, warn
        self._job_id = own_job_id() or ""
        self._shell_state = b""
        if descriptor := os.environ.pop(SHELL_STATE_VARIABLE, None):
            with contextlib.suppress(OSError), open(int(descriptor), "rb") as file:
                self._shell_state = file.read()

    def requeue(self) -> None:
        """Put this job back into the queue, where it may get the same nodes."""
        if in_borrowed_allocation():  # That is the user's, and no batch job.
            self._warn(f"the run goes on as job {self.resubmit([])}")
            return
        _patiently(lambda: requeue(self._job_id))

    def slurm_requeues(self) -> bool:
        """Say whether Slurm requeues the job by itself, after a node failure that it has noticed."""
        return not in_borrowed_allocation() and may_requeue(self._job_id)

    def resubmit(self, avoid: list[str]) -> str:
        """Queue a new job without these nodes, and return its id."""
        environ = self._submitted_environment()
        return _patiently(lambda: queue_again(self._folder, self._plan.sbatch, avoid, environ, self._warn))

    def _submitted_environment(self) -> dict[str, str]:
        """Return the environment as it was before `setup`, which will run again."""
        environ = dict(os.environ)
        if self._shell_state:
            restore = ["/bin/bash", "-c", 'eval "$(</dev/stdin)"; exec /usr/bin/env -0']
            listed = subprocess.run(restore, input=self._shell_state, env={}, capture_output=True).stdout
            environ = dict(os.fsdecode(it).partition("=")[::2] for it in listed.split(b"\0") if it) or environ
        if os.environ.get("SLURM_JOB_ID", "") in environ.get("TMPDIR", ""):
            del environ["TMPDIR"]
        return {name: value for name, value in environ.items() if name not in _OF_THIS_ALLOCATION}


def _patiently(call: Callable[[], _Result]) -> _Result:
    deadline = time.monotonic() + _CONTROLLER_PATIENCE_S
    while True:
        try:
            return call()
        except SlurmError as error:
            if not error.unreachable or time.monotonic() > deadline:
                raise
        time.sleep(2)
