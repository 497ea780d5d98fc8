"""The `rdma-launch` command."""

from __future__ import annotations

import atexit
import gc
import importlib
import io
import os
import sys
from collections import UserDict
from typing import Any

import click

from rdma_launch import __version__
from rdma_launch.cli.views.terminal import redacted
from rdma_launch.errors import LaunchError

# Each command's module in this package, in the order of --help.
_MODULES = {
    "init": "init",
    "check": "check",
    "fetch": "fetch",
    "render": "check",
    "schema": "schema",
    "submit": "submit",
    "status": "status",
    "nodes": "nodes",
    "logs": "status",
    "cancel": "status",
    "resume": "submit",
    "diagnose": "diagnose",
    "report": "report",
    "probe": "probe",
    "fabric": "fabric",
    "bench": "bench",
}


class _LoadedOnUse(UserDict[str, Any]):
    def __getitem__(self, name: str) -> Any:
        return getattr(importlib.import_module(f"rdma_launch.cli.{self.data[name]}"), name)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except LaunchError as error:
            click.echo(redacted(str(error)), err=True)
            ctx.exit(error.exit_code)


@click.group(cls=Commands, commands=_LoadedOnUse(_MODULES), context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="rdma-launch")
def cli() -> None:
    """Train with Ray and VERL on Slurm, with a tuned RDMA environment.

    Exit codes: 0 done, 1 a check or the job failed, 2 bad input.
    """


def main() -> None:
    if sys.platform != "linux":
        sys.exit("rdma-launch runs on Linux only.")
    # Imports make many objects and no garbage. Looking through them, also at the exit, is a sixth of `render`'s time.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    if "_RDMA_LAUNCH_COMPLETE" in os.environ:
        from rdma_launch.cli import shells

        shells.register()
    cli(prog_name="rdma-launch")
