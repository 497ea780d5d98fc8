"""The batch script: `#SBATCH` lines, the user's set-up, and a call of the supervisor."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from rdma_launch.job.python import JobPython
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.plan import SHELL_STATE_VARIABLE
from rdma_launch.slurm.directives import Options, directives
from rdma_launch.withheld import restored_by_bash

_TEMPLATE = """\
#!/bin/bash
{directives}

# Written by rdma-launch. The program and its environment are in the run folder that `submit` makes.
rdma_launch_run={run}
export RDMA_LAUNCH_PYTHON={python}
{fall_back}
# NFS can show a new file a minute late.
until [[ -e $rdma_launch_run/{kit} && -e $rdma_launch_run/{plan} && -e $rdma_launch_run/{record} ]]; do
    if ((SECONDS > 120)); then
        echo "$HOSTNAME cannot see $rdma_launch_run. Put the run folder on a shared file system." >&2
        exit 1
    fi
    sleep 0.2
done

rdma_launch_supervise() {{
    if ! command -v -- "$RDMA_LAUNCH_PYTHON" >/dev/null; then
        set -- "$1" --no-python "$RDMA_LAUNCH_PYTHON"
        RDMA_LAUNCH_PYTHON=python3
    fi
    exec "$RDMA_LAUNCH_PYTHON" -X utf8 "$1/{kit}" "$@"
}}
{setup}
rdma_launch_supervise "$rdma_launch_run"
"""

_SETUP = """
# Kept for a retry on other nodes, which starts from the environment that was submitted.
exec {{{state}}}<<<"$(export -p; export -fp)"
export {state}
trap 'rdma_launch_supervise "$rdma_launch_run" --setup-failed "$?"' EXIT
trap 'exit 143' TERM
set -e
cd -- {workdir}
{before}{lines}
set +eu
trap - EXIT
{after}"""


def render_script(options: Options, folder: RunFolder, workdir: str, python: JobPython, setup: Sequence[str]) -> str:
    setup_text = _SETUP.format(
        state=SHELL_STATE_VARIABLE,
        workdir=shlex.quote(workdir),
        before=python.before_setup,
        # Through eval, an open quote is that line's error, and no line can pass for a directive.
        lines="\n".join(f"eval {_one_line(line)}" for line in setup),
        after=python.after_setup,
    )
    return _TEMPLATE.format(
        directives="\n".join(directives(options)),
        run=shlex.quote(str(folder.path)),
        python=shlex.quote(python.path),
        fall_back=python.fall_back,
        kit=folder.kit.name,
        plan=folder.plan.name,
        record=folder.record.name,
        setup=setup_text if setup else "",
    )


def _one_line(text: str) -> str:
    return restored_by_bash(shlex.quote(text)).replace("\n", "'$'\\n''").replace("\r", "'$'\\r''")
