"""Running Slurm's commands, with a time limit and an error that names the cause."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence

from rdma_launch.errors import LaunchError, Problem

TIMEOUT_S = 30
# For a view, where a person waits. Slurm's own commands keep trying a dead controller for longer.
QUICK_S = 10
# Those of the user's own variables that would filter or reformat what we ask for, or put it to another cluster.
_QUERY_VARIABLES = ("SQUEUE_", "SINFO_", "SACCT_", "SCANCEL_", "SCONTROL_", "SLURM_TIME_FORMAT", "SLURM_CLUSTERS")
_NOT_TAKEN_UP = r"\(connect failure\)|in standby mode|[Rr]ate limit exceeded"
_NOT_ANSWERED = r"gave no answer|timed out|Zero Bytes|Unable to contact"


class SlurmError(LaunchError):
    @property
    def unreachable(self) -> bool:
        """No controller took the request up, so it is safe to repeat."""
        return bool(re.search(_NOT_TAKEN_UP, str(self)))

    @property
    def refused(self) -> bool:
        """The controller said no. After a timeout, by contrast, it may have acted."""
        return not self.unreachable and not re.search(_NOT_ANSWERED, str(self))

    @property
    def unanswered(self) -> bool:
        """The controller may have acted, or may still."""
        return not self.unreachable and not self.refused

    def for_a_view(self) -> Problem:
        cause = self.problems[0]
        if self.refused:
            return cause
        return Problem(
            f"Slurm's controller does not answer: {cause.message}", "Try `scontrol ping`, and tell the operator."
        )


def on(clusters: str | None) -> list[str]:
    return [f"--clusters={clusters}"] if clusters else []


def on_the_shells_clusters() -> list[str]:
    """For a question that the user's own Slurm commands would put elsewhere too."""
    return on(os.environ.get("SLURM_CLUSTERS"))


def slurm(
    command: Sequence[str], env: Mapping[str, str] | None = None, timeout_s: float = TIMEOUT_S, relay: bool = False
) -> str:
    """With `relay`, the warnings of a command that succeeds go on to our own stderr."""
    env = env or _for_a_query()
    try:
        done = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=timeout_s
        )
    except subprocess.TimeoutExpired:
        raise SlurmError.of(f"{command[0]} gave no answer in {timeout_s:g} s", "Try `scontrol ping`.") from None
    except OSError as error:
        raise SlurmError.of(f"cannot run {command[0]}: {error.strerror}", "Use a login node.") from None
    if done.returncode < 0:
        raise SlurmError.of(f"{command[0]} gave no answer: it was killed by signal {-done.returncode}")
    if done.returncode:
        said = [re.sub(rf"^{command[0]}: (error: )?", "", line) for line in done.stderr.splitlines() if line.strip()]
        raise SlurmError.of(f"{command[0]}: {'; '.join(said) or f'exit code {done.returncode}'}")
    if relay:
        sys.stderr.write(done.stderr)
    return done.stdout


def _for_a_query() -> dict[str, str]:
    kept = {name: value for name, value in os.environ.items() if not name.startswith(_QUERY_VARIABLES)}
    return {**kept, "SLURM_BITSTR_LEN": "0"}  # Otherwise a list of an array's tasks is cut at 64 characters.
