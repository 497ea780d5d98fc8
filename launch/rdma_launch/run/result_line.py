"""How a program of the kit's own hands back its result: as one marked line of JSON in its output."""

from __future__ import annotations

import json
from typing import Any

from rdma_launch import strict_json

_MARK = "rdma-launch-result "


def print_result(result: object) -> None:
    print(_MARK + strict_json.dumps(result))


def result_in(output: str) -> Any:
    """The last one. None where there is none, or only a part of it has arrived."""
    _, mark, rest = output.rpartition(_MARK)
    try:
        return json.loads(rest.partition("\n")[0]) if mark else None
    except ValueError:
        return None
