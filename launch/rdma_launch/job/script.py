"""The batch script: `#SBATCH` lines, the user's set-up, and a call of the supervisor."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from rdma_launch.run.folder import RunFolder
from rdma_launch.slurm.directives import Options, directives

_TEMPLATE = """\
#!/bin/bash
{directives}

# Written by rdma-launch. The program and its environment are in the run folder that `submit` makes.
rdma_launch_run={run}
export RDMA_LAUNCH_PYTHON={python}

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
        echo "$HOSTNAME has no $RDMA_LAUNCH_PYTHON. Set 'python' in the job file." >&2
        exec python3 "$rdma_launch_run/{kit}" "$rdma_launch_run" --no-python "$RDMA_LAUNCH_PYTHON"
    fi
    exec "$RDMA_LAUNCH_PYTHON" -X utf8 "$rdma_launch_run/{kit}" "$rdma_launch_run" "$@"
}}
{setup}
rdma_launch_supervise
"""

_SETUP = """
trap 'rdma_launch_supervise --setup-failed "$?"' EXIT
trap 'exit 143' TERM
set -e
cd -- {workdir}
{before}{lines}
set +eu
trap - EXIT
{after}"""

_REMEMBER_PYTHON = "rdma_launch_python3=$(command -v python3 || true)\n"
_FOLLOW_PYTHON = """\
# An environment that the set-up activated is the job's.
[[ $(command -v python3) == "$rdma_launch_python3" ]] || RDMA_LAUNCH_PYTHON=python3
"""


def render_script(
    options: Options, folder: RunFolder, workdir: str, python: str, python_is_a_guess: bool, setup: Sequence[str]
) -> str:
    setup_text = _SETUP.format(
        workdir=shlex.quote(workdir),
        before=_REMEMBER_PYTHON if python_is_a_guess else "",
        # Through eval, an open quote is that line's error, and no line can pass for a directive.
        lines="\n".join(f"eval {_one_line(line)}" for line in setup),
        after=_FOLLOW_PYTHON if python_is_a_guess else "",
    )
    return _TEMPLATE.format(
        directives="\n".join(directives(options)),
        run=shlex.quote(str(folder.path)),
        python=shlex.quote(python),
        kit=folder.kit.name,
        plan=folder.plan.name,
        record=folder.record.name,
        setup=setup_text if setup else "",
    )


def _one_line(text: str) -> str:
    return shlex.quote(text).replace("\n", "'$'\\n''").replace("\r", "'$'\\r''")
