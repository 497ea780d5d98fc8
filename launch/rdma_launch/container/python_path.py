"""PYTHONPATH in an image: the job's goes before the image's own, which in VERL's images leads to Megatron."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

PYTHONPATH = "PYTHONPATH"
NO_VERL_FIX = (
    "VERL's images hold no VERL. Keep the job file in the top folder of your checkout, "
    "or name that folder with `env: {PYTHONPATH: /path/to/verl}`."
)
# What `before_the_images` does, for a command that no agent starts.
_PREPEND = 'export PYTHONPATH="${0:+$0${PYTHONPATH:+:$PYTHONPATH}}"; exec "$@"'


def without_the_hosts(environ: Mapping[str, str], stated: Mapping[str, str]) -> dict[str, str]:
    """Outside the image. Once the job states a path, the shell's must not pass for the image's."""
    return {name: value for name, value in environ.items() if name != PYTHONPATH or name not in stated}


def before_the_images(stated: Mapping[str, str], inside: Mapping[str, str]) -> dict[str, str]:
    """Inside the image. An empty path of the job's clears the image's."""
    if not stated.get(PYTHONPATH) or not inside.get(PYTHONPATH):
        return {}
    return {PYTHONPATH: os.pathsep.join([stated[PYTHONPATH], inside[PYTHONPATH]])}


def prefix_for(stated: Mapping[str, str]) -> list[str]:
    """Return the words that give a command in the image the job's path."""
    return ["sh", "-c", _PREPEND, stated[PYTHONPATH]] if PYTHONPATH in stated else []


def checkouts_on(stated: Mapping[str, str], workdir: Path) -> Iterator[str]:
    """Yield this host's checkouts of VERL that the path names. Any other entry may mean a folder of the image's."""
    for entry in filter(None, stated.get(PYTHONPATH, "").split(os.pathsep)):
        folder = os.path.abspath(workdir / entry)
        if os.path.isfile(f"{folder}/verl/__init__.py") and not folder.endswith(("site-packages", "dist-packages")):
            yield folder
