"""How soon the launcher answers. `ours` is `render`, `baseline` the same with every command and library loaded first,
and `floor` a Python that only imports click, PyYAML and pydantic, and makes one model.

All have their compiled files, as after an installation. The CPU times are there for a machine that is not quiet.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

_JOB = str(Path(__file__).parents[2] / "examples/quickstart/job.yaml")
_MAIN = "from rdma_launch.cli.main import cli, main; "
_EVERYTHING = "import jinja2, rich.console, rich.live, rdma_launch.job.submit; list(cli.commands.values()); "
_LIBRARIES = (
    "import gc, os; gc.disable(); import click, pydantic, yaml; pydantic.create_model('A', a=(int, 1)); os._exit(0)"
)
_SIDES = {
    "ours": [_MAIN + "main()", "render", _JOB],
    "baseline": [_MAIN + _EVERYTHING + "cli()", "render", _JOB],
    "floor": [_LIBRARIES],
    "help": [_MAIN + "main()", "--help"],
    "python": ["pass"],
}


def run(repeats: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as cache:
        env = {**os.environ, "PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        rounds = [{side: _timed(words, env) for side, words in _SIDES.items()} for _ in range(repeats + 1)][1:]
    wall, cpu = ({side: statistics.median(it[side][kind] for it in rounds) for side in _SIDES} for kind in (0, 1))
    return {
        "name": "commands",
        "unit": "s",
        **{side: round(seconds, 3) for side, seconds in wall.items()},
        "ratio": round(wall["baseline"] / wall["ours"], 2),
        "cpu_s": {side: round(seconds, 3) for side, seconds in cpu.items()},
        "load": round(os.getloadavg()[0], 1),
    }


def _timed(words: list[str], env: dict[str, str]) -> tuple[float, float]:
    started, before = time.monotonic(), os.times()
    subprocess.run([sys.executable, "-c", *words], env=env, stdout=subprocess.DEVNULL, check=True)
    after = os.times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return time.monotonic() - started, cpu_s
