"""What a dry run would change: noted by each task, and told at the end."""

from __future__ import annotations

import collections
import json
import uuid
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from ansible import constants

from ..module_utils.rdma_launch.errors import name_some
from .roster import HOSTS_NAMED

_CHANGES_NAMED = 4


@dataclass(frozen=True)
class Planned:
    host: str
    task: str
    changes: list[str]
    drain: bool = False
    reboot: bool = False


def _folder() -> Path:
    """Tasks run in processes of their own. They share this folder, which Ansible removes when the run ends."""
    return Path(constants.DEFAULT_LOCAL_TMP, "rdma-launch-plan")


def note(planned: Planned) -> None:
    _folder().mkdir(exist_ok=True)
    (_folder() / uuid.uuid4().hex).write_text(json.dumps(asdict(planned)))


def noted() -> list[Planned]:
    files = sorted(_folder().glob("*"), key=lambda file: file.stat().st_mtime_ns)
    return [Planned(**json.loads(file.read_text())) for file in files]


def render(plan: Sequence[Planned], hosts: Sequence[str], finished: Collection[str]) -> str:
    """Make a table with a row for each host, and then list the changes, once for all hosts that have the same."""
    by_host: dict[str, list[Planned]] = {host: [] for host in hosts}
    for planned in plan:
        by_host.setdefault(planned.host, []).append(planned)
    rows = [("HOST", "WOULD CHANGE", "NEEDS")]
    hosts_with = collections.defaultdict(list)
    for host, own in by_host.items():
        count = str(sum(len(it.changes) for it in own) or "nothing")
        needs = "a drain" if any(it.drain for it in own) else "-"
        needs = "a drain and a reboot" if any(it.reboot for it in own) else needs
        rows.append(
            (host, "unknown", "see its error above") if host in hosts and host not in finished else (host, count, needs)
        )
        if own:
            hosts_with[tuple(dict.fromkeys(map(_line, own)))].append(host)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    for changes, alike in hosts_with.items():
        lines += ["", f"{name_some(alike, HOSTS_NAMED)}:", *changes]
    return "\n".join(lines)


def _line(planned: Planned) -> str:
    mark = " (reboot)" if planned.reboot else " (drain)" if planned.drain else ""
    return f"  {planned.task}{mark}: {name_some(list(dict.fromkeys(planned.changes)), _CHANGES_NAMED)}"
