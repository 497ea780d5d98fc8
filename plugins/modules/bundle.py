from __future__ import annotations

import shutil
from functools import partial
from pathlib import Path

from ..module_utils.operating_system import System
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.packages.manager import package_manager
from ..module_utils.packages.sources import BUNDLE, INSTALL_TIMEOUT_S, SOURCES_OPTION, Sources, check_sha256, sha256_of
from ..module_utils.rdma_launch.errors import LaunchError
from ..module_utils.rdma_launch.host.system import Change, make_folder, run
from ..module_utils.rdma_launch.util.files import read

DOCUMENTATION = """
module: bundle
short_description: Pack what the roles have downloaded into one file, or unpack it on a closed node
description: Internal to the roles.
author: rdma-launch
"""
OPTIONS = {
    "state": {"choices": ["packed", "unpacked"], "required": True},
    "archive": {"type": "path", "required": True},
    "sha256": {},
    "sources": SOURCES_OPTION,
}


def _made_for() -> str:
    system = System.here()
    return f"{system.name} {system.architecture}"


def _pack(params: Params, outcome: Outcome) -> None:
    sources = Sources.of(params)
    assert sources.collect_into
    package_manager(sources).index(sources.collect_into / "packages")
    (sources.collect_into / "system").write_text(_made_for())
    run("tar", "--create", f"--file={params['archive']}", ".", cwd=sources.collect_into, timeout_s=INSTALL_TIMEOUT_S)
    outcome.result["sha256"] = sha256_of(Path(params["archive"]))


def _unpack(archive: Path, sha256: str) -> None:
    check_sha256(archive, sha256, "bundle_sha256")
    shutil.rmtree(BUNDLE, ignore_errors=True)
    make_folder(BUNDLE)
    run(
        "tar",
        "--extract",
        "--no-same-owner",
        "--no-overwrite-dir",
        f"--file={archive}",
        cwd=BUNDLE,
        timeout_s=INSTALL_TIMEOUT_S,
    )
    if (system := read(BUNDLE / "system")) != _made_for():
        raise LaunchError.of(f"the bundle is for {system}, not {_made_for()}", "Make one on a machine like this one.")
    (BUNDLE / "sha256").write_text(sha256.lower())
    archive.unlink()


def work(params: Params, outcome: Outcome) -> None:
    if params["state"] == "packed":
        outcome.apply([Change(params["archive"], "", "a bundle", partial(_pack, params, outcome))])
    elif (found := read(BUNDLE / "sha256")) != params["sha256"].lower():
        outcome.apply(
            [
                Change(
                    "bundle", found or "", params["sha256"], partial(_unpack, Path(params["archive"]), params["sha256"])
                )
            ]
        )


if __name__ == "__main__":
    run_module(OPTIONS, work)
