"""What the batch script calls: `python kit.zip RUN_DIR [--setup-failed CODE | --no-python PATH]`."""

from __future__ import annotations

import json
import os
import traceback
from pathlib import Path

from rdma_launch.errors import LaunchError
from rdma_launch.processes import adopt_orphans, kill_descendants
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.plan import Plan
from rdma_launch.supervisor.journal import Journal
from rdma_launch.supervisor.outcome import Outcome
from rdma_launch.supervisor.supervisor import Supervisor


def main(arguments: list[str]) -> int:
    folder = RunFolder(Path(arguments[0]))
    plan = Plan(**json.loads(folder.plan.read_bytes()))
    adopt_orphans()
    journal = Journal(folder, None if plan.local else os.environ.get("SLURM_JOB_ID"))
    supervisor = Supervisor(plan, journal)
    try:
        if arguments[1:2] == ["--setup-failed"]:
            code = int(arguments[2]) or 1
            failure = Outcome.failed(f"`setup` ended the script with code {arguments[2]}", "See `logs --job`.", code)
            outcome = supervisor.stopped_from_outside() if code > 128 else failure
        elif arguments[1:2] == ["--no-python"]:
            fix = "Set `python` to an environment that the nodes can see."
            outcome = Outcome.failed(f"{os.uname().nodename} has no {arguments[2]}", fix, 127)
        else:
            outcome = supervisor.run()
    except LaunchError as error:
        outcome = Outcome.failed(error.problems[0].message, error.problems[0].fix)
    except Exception as error:
        traceback.print_exc()
        outcome = Outcome.failed(f"the supervisor failed: {error}", "See `logs --job`.")
    kill_descendants()
    journal.finish(outcome)
    return outcome.exit_code
