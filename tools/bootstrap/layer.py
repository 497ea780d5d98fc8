"""A virtual environment that lies over this one: it holds other versions of a few packages, and sees the rest."""

import subprocess
import sysconfig
import venv
from collections.abc import Sequence
from pathlib import Path


def make_layer(folder: Path, *installs: Sequence[str]) -> Path:
    """Runs `pip install` there with each list of arguments, unless that was done before. Returns its Python."""
    python, done = folder / "bin/python", folder / ".installed"
    wanted = repr([list(arguments) for arguments in installs])
    if done.exists() and done.read_text() == wanted:
        return python
    venv.create(folder, symlinks=True, clear=True)
    below = sysconfig.get_path("purelib")
    own = sysconfig.get_path("purelib", vars={"base": str(folder)})
    Path(own, "below.pth").write_text(f"import site; site.addsitedir({below!a})\n")
    for arguments in installs:
        # pip would list each pin of the packages below that this layer departs from, which is its purpose.
        subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", *arguments], check=True)
    done.write_text(wanted)
    return python
