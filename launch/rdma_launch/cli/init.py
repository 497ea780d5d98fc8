"""`init`: a first job file."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence
from pathlib import Path

import click

from rdma_launch.cli import completion, options
from rdma_launch.errors import InputError


@click.command()
@click.option("--recipe", shell_complete=completion.recipes, help="The recipe to start from. [default: quickstart]")
@click.option(
    "--from", "script", type=options.PATH, help="A shell script to read, in place of a recipe. It is not run."
)
@click.argument("arguments", nargs=-1, metavar="[-- SCRIPT_ARGUMENTS]")
@click.option("-o", "--output", type=options.PATH, default="job.yaml", show_default=True, help="The file to write.")
@click.option("--list", "list_only", is_flag=True, help="List the recipes.")
@options.as_json
def init(
    recipe: str | None, script: Path | None, arguments: Sequence[str], output: Path, list_only: bool, as_json: bool
) -> None:
    """Write a commented job file from a recipe, or from a training script."""
    from rdma_launch.recipes import recipes, write_recipe

    if script and (recipe or list_only):
        raise InputError.of("--from takes the place of a recipe", "Leave out --recipe and --list.")
    if script:
        _from_script(script, arguments, output, as_json)
        return
    if arguments:
        raise InputError.of(
            f"unexpected argument {arguments[0]!r}", "Name a script with --from, a recipe with --recipe."
        )
    recipe = recipe or "quickstart"
    if list_only:
        if as_json:
            options.print_json({"recipes": recipes()})
        else:
            click.echo("\n".join(f"{name:18} {summary}" for name, summary in recipes().items()))
        return
    written = write_recipe(recipe, output)
    if as_json:
        options.print_json({"files": list(map(str, written))})
        return
    job = shlex.quote(str(output))
    click.echo(f"Wrote {', '.join(map(str, written))}")
    click.echo(f"Next: rdma-launch submit {job} --local" if recipe == "quickstart" else f"Next: read the top of {job}")


def _from_script(script: Path, arguments: Sequence[str], output: Path, as_json: bool) -> None:
    from rdma_launch.from_script.convert import convert
    from rdma_launch.from_script.gaps import LEFT_OUT, UNRESOLVED
    from rdma_launch.recipes import write_job

    draft = convert(script, arguments, os.environ, output.parent)
    write_job(output, draft.text().encode(), {})
    for note in draft.notes:
        click.echo(str(note), err=True)
    if as_json:
        options.print_json({"files": [str(output)], "notes": [it.to_json() for it in draft.notes]})
        return
    left = sum(note.severity == LEFT_OUT for note in draft.notes)
    click.echo(f"Wrote {output}" + (f", without the {left} thing(s) listed at its top" if left else ""))
    first = "replace each `<fill in: …>`, then " if any(note.severity == UNRESOLVED for note in draft.notes) else ""
    click.echo(f"Next: {first}rdma-launch check {shlex.quote(str(output))}")
