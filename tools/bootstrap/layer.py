"""A virtual environment that lies over another: it holds other versions of a few packages, and sees the rest."""

import re
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path

_STACKS = Path(__file__).resolve().parents[2] / "build/stacks"


def make_layer(folder: Path, arguments: Sequence[str], below: Path = Path(sys.prefix)) -> Path:
    """Makes the environment and runs `pip install` there, unless that was done before. Returns its Python."""
    python, done = folder / "bin/python", folder / ".installed"
    if not done.exists() or done.read_text() != repr(list(arguments)):
        venv.create(folder, symlinks=True, clear=True)
        (site_packages(folder) / "below.pth").write_text(
            f"import site; site.addsitedir({str(site_packages(below))!a})\n"
        )
        pip_install(python, arguments)
        done.write_text(repr(list(arguments)))
    return python


def pip_install(python: Path, arguments: Sequence[str]) -> None:
    """Installs into a layer, without pip's list of the pins below that it departs from: that is its purpose."""
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments], check=True)


def site_packages(environment: Path) -> Path:
    """Returns the folder that holds a virtual environment's own packages."""
    return Path(sysconfig.get_path("purelib", vars={"base": str(environment)}))


def layer_with(pins: Sequence[str], no_deps: bool = False, below: Path = Path(sys.prefix)) -> Path:
    """Returns the Python of a layer in build/stacks that has these packages."""
    name = re.sub(r"[^\w.]+", "-", " ".join([below.name.removeprefix(".venv"), *pins])).strip("-")
    return make_layer(_STACKS / name, ["--no-deps", *pins] if no_deps else pins, below)
