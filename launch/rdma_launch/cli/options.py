"""The options that several commands share."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rdma_launch.cli import completion

PATH = click.Path(path_type=Path, readable=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
site = click.option("--site", "site_file", type=PATH, help="A site file, in place of /etc/rdma-launch/site.yaml.")
run_dir = click.option("--run-dir", type=PATH, help="The run folder. [default: runs/NAME-TIMESTAMP]")
wait = click.option("--wait", is_flag=True, help="Follow the job, and exit with its code.")
watch = click.option("-w", "--watch", is_flag=True, help="Keep it up to date, until Ctrl-C.")
assignments = click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    shell_complete=completion.assignments,
    help="Change a key of the job file: nodes=2, env.HF_HOME=/hf, verl.data.train_batch_size=64.",
)
sweep = click.option(
    "--sweep",
    "axes",
    multiple=True,
    metavar="KEY=A,B",
    shell_complete=completion.assignments,
    help="A run for each value, with keys as for --set. Repeat it for every combination.",
)
here = click.option(
    "--here/--queue",
    default=None,
    help="Run in the allocation around this shell, or as a new job. [default: here, inside an salloc that fits]",
)


class Number(click.FloatRange):
    """Accepts a number within a range, and refuses NaN, which lies outside no range."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        """Return the number, or fail with a usage error."""
        number = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail("give a number.", param, ctx)
        return number


interval = click.option(
    "--interval", type=Number(0.1, 86400), default=5, help="Seconds between refreshes. [default: 5]"
)


def job(command: Callable[..., Any]) -> Callable[..., Any]:
    """Give a command its JOB argument, with --set, --site and --json."""
    return click.argument("job", type=PATH)(assignments(site(as_json(command))))
