from __future__ import annotations

import base64
import compileall
import hashlib
import io
import os
import shutil
import zipfile
from functools import partial
from pathlib import Path

from ..module_utils.ledger import edited
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.rdma_launch.host.system import Change
from ..module_utils.rdma_launch.util.files import entries

DOCUMENTATION = """
module: kit
short_description: Put the rdma_launch package on a host
description: Internal to the roles. A link switches from one release to the next, so no one sees half of each.
author: rdma-launch
"""
OPTIONS = {"archive_base64": {"required": True, "no_log": True}, "link": {"type": "path", "required": True}}


def _install(archive: bytes, folder: Path, link: Path) -> None:
    # A host that has the kit and no ledger is taken for one of 0.1.0.
    with edited() as ledger:
        ledger.note_folders(link.parent)
    earlier = link.resolve()
    shutil.rmtree(folder, ignore_errors=True)
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        files.extractall(folder)
    # Users cannot write there, so they would compile it at every start.
    compileall.compile_dir(folder, quiet=2)
    new_link = link.with_name(f".{link.name}")
    new_link.unlink(missing_ok=True)
    new_link.symlink_to(folder.name)
    new_link.replace(link)
    for other in entries(link.parent):
        if other.name.startswith(f"{link.name}-") and other not in (folder, earlier):
            shutil.rmtree(other)


def work(params: Params, outcome: Outcome) -> None:
    archive, link = base64.b64decode(params["archive_base64"]), Path(params["link"])
    folder = link.with_name(f"{link.name}-{hashlib.sha256(archive).hexdigest()[:12]}")
    found = os.readlink(link) if link.exists() else ""
    if found != folder.name:
        outcome.apply([Change(str(link), found, folder.name, partial(_install, archive, folder, link))])


if __name__ == "__main__":
    run_module(OPTIONS, work)
