from __future__ import annotations

import sys
import tempfile
from functools import partial
from pathlib import Path

from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.packages.sources import BUNDLE, INSTALL_TIMEOUT_S, SOURCES_OPTION, Sources
from ..module_utils.rdma_launch.host.system import Change, replace_file, run
from ..module_utils.rdma_launch.util.files import read

DOCUMENTATION = """
module: python_environment
short_description: Make a virtual environment with these requirements
description: Internal to the roles. One that is only half made is made again.
author: rdma-launch
"""
OPTIONS = {
    "path": {"type": "path", "required": True},
    "python": {"default": sys.executable},
    "requirements": {"type": "list", "elements": "str", "required": True},
    # Lines of a requirements file, which keeps an index's password off the command line.
    "pip_options": {"type": "list", "elements": "str", "default": [], "no_log": True},
    "sources": SOURCES_OPTION,
}
_NO_INDEX = "On a closed site, set `rdma_pip_options`, `rdma_proxy` or `bundle_file`."


def _pip(params: Params, environment: Path, *words: str) -> None:
    sources = Sources.of(params)
    options = ["--no-index", f"--find-links={BUNDLE}/wheels"] if sources.bundle else params["pip_options"]
    run(params["python"], "-m", "venv", "--clear", str(environment), timeout_s=900)
    with tempfile.NamedTemporaryFile("w") as file:
        print(*options, *params["requirements"], sep="\n", file=file, flush=True)
        pip = [f"{environment}/bin/python", "-m", "pip", "--disable-pip-version-check", "--no-input", "--no-cache-dir"]
        shown_as = f"pip {words[0]} {' '.join(params['requirements'])}"
        run(
            *pip,
            *words,
            f"--requirement={file.name}",
            env=sources.env,
            timeout_s=INSTALL_TIMEOUT_S,
            fix=_NO_INDEX,
            shown_as=shown_as,
        )


def _make(params: Params, stamp: Path, wanted: str) -> None:
    _pip(params, stamp.parent, "install")
    replace_file(stamp, wanted.encode())


def _collect(params: Params, folder: Path) -> None:
    with tempfile.TemporaryDirectory() as environment:
        _pip(params, Path(environment), "wheel", f"--wheel-dir={folder}/wheels")


def work(params: Params, outcome: Outcome) -> None:
    stamp = Path(params["path"], "rdma-launch-requirements.txt")
    wanted = "\n".join([f"# {params['python']}", *params["requirements"]])
    if folder := Sources.of(params).collect_into:
        outcome.apply([Change("bundle", "", wanted, partial(_collect, params, folder))])
    elif read(stamp) != wanted or not (stamp.parent / "bin/python").exists():
        outcome.apply([Change(params["path"], read(stamp) or "", wanted, partial(_make, params, stamp, wanted))])


if __name__ == "__main__":
    run_module(OPTIONS, work)
