"""The `rdma-launch` command."""

import importlib
import io
import os
import sys
from collections import UserDict
from typing import Any

import click

from rdma_launch import __version__
from rdma_launch.cli import completion
from rdma_launch.cli.output import redacted
from rdma_launch.errors import LaunchError

# In the order of --help. Each is in the module of its name, but for `schema`.
_COMMANDS = "init check fetch render schema submit status nodes logs cancel resume diagnose report probe fabric bench"
_MODULES = {name: name for name in _COMMANDS.split()} | {"schema": "render"}


class _LoadedOnUse(UserDict[str, Any]):
    """Imports a command's module only when click asks for that command."""

    def __getitem__(self, name: str) -> Any:
        return getattr(importlib.import_module(f"rdma_launch.cli.{self.data[name]}"), name)


class _Commands(click.Group):
    """Lists the commands in our order, and prints our errors without a traceback."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LaunchError as error:
            click.echo(redacted(str(error)), err=True)
            ctx.exit(error.exit_code)


@click.group(cls=_Commands, commands=_LoadedOnUse(_MODULES), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="rdma-launch")
def cli() -> None:
    """Train with Ray and VERL on Slurm, with a tuned RDMA environment.

    Exit codes: 0 done, 1 a check or the job failed, 2 bad input.
    """


def main() -> None:
    """Run the command that the process was started with."""
    if sys.platform != "linux":
        sys.exit("rdma-launch runs on Linux only.")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if "_RDMA_LAUNCH_COMPLETE" in os.environ:
        completion.register_shells()
    cli(prog_name="rdma-launch")
