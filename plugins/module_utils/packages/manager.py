"""This system's package manager."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Union

from ..operating_system import System
from ..rdma_launch.host.system import Change
from .apt import Apt
from .dnf import Dnf
from .sources import Request, Sources

Manager = Union[Apt, Dnf]


def package_manager(sources: Sources) -> Manager:
    return Dnf(sources) if System.here().family == "redhat" else Apt(sources)


def has_version(found: str | None, wanted: str | None) -> bool:
    """1.2 is the start of 1.2-3, but not of 1.25."""
    return found is not None and (not wanted or re.match(rf"{re.escape(wanted)}(?![0-9])", found) is not None)


def missing(request: Request, installed: Mapping[str, str]) -> dict[str, str | None]:
    return {
        name: version for name, version in request.packages.items() if not has_version(installed.get(name), version)
    }


def package_changes(manager: Manager, request: Request) -> Iterator[Change]:
    """What is installed is never upgraded unasked."""
    if request.packages and (absent := missing(request, manager.installed())):
        wanted = "\n".join(f"{name} {version or ''}".strip() for name, version in absent.items())
        yield Change("packages", "", wanted, partial(manager.install, replace(request, packages=absent)))
