"""Every Slurm command of the launcher is in `slurm/`."""

import ast

import pytest

from support.places import ROOT

PACKAGE = ROOT / "launch/rdma_launch"
PROGRAMS = {"srun", "sbatch", "squeue", "scontrol", "sinfo", "scancel", "sacct"}
RUNNERS = {"run", "attempt", "Popen", "call", "check_call", "check_output", "system", "popen", "execvp", "execlp"}


def name_of(function):
    return getattr(function, "id", None) or getattr(function, "attr", None)


def starts_with_a_program(node):
    if isinstance(node, ast.List | ast.Tuple | ast.Starred | ast.JoinedStr):
        return starts_with_a_program(next(ast.iter_child_nodes(node), None))
    return isinstance(node, ast.Constant) and str(node.value).partition(" ")[0] in PROGRAMS


def commands_in(source):
    """The lines that call `slurm`, or that put a Slurm program first in a list or in what is run."""
    nodes = list(ast.walk(ast.parse(source)))
    # A module may have a function of its own by that name.
    runs_slurm = not any(isinstance(it, ast.FunctionDef) and it.name == "slurm" for it in nodes)
    lines = {it.lineno for it in nodes if isinstance(it, ast.List) and starts_with_a_program(it)}
    for call in (it for it in nodes if isinstance(it, ast.Call) and it.args):
        name = name_of(call.func)
        if (name == "slurm" and runs_slurm) or (name in RUNNERS and starts_with_a_program(call.args[0])):
            lines.add(call.lineno)
    return sorted(lines)


def test_no_other_module_runs_a_slurm_command():
    outside = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] != "slurm"]
    assert [f"{path}:{line}" for path in outside for line in commands_in(path.read_bytes())] == []


@pytest.mark.parametrize(
    ("source", "found"),
    [
        ("slurm(command)", True),
        ("commands.slurm(command)", True),
        ("command = ['srun', *options]", True),
        ("command = [*('srun', '--overlap'), program]", True),
        ("subprocess.run(('squeue', '--me'))", True),
        ("run('scontrol', 'ping')", True),
        ("os.system(f'scancel {job}')", True),
        ("shutil.which('sbatch')", False),
        ("place('sbatch', 'gres')", False),
        ("words = []", False),
    ],
)
def test_what_counts_as_a_command(source, found):
    assert bool(commands_in(source)) == found
