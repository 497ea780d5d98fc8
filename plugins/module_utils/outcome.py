"""How every module runs: it reads, lists the differences, and applies them in this one place."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from ansible.module_utils.basic import AnsibleModule

from .ledger import CONSENT
from .rdma_launch.errors import LaunchError
from .rdma_launch.host.system import Change, load_state, save_state

Params = dict[str, Any]


class Outcome:
    def __init__(self, check_mode: bool) -> None:
        self.check_mode = check_mode
        self.changes: list[Change] = []
        self.result: dict[str, Any] = {}

    def apply(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.changes.append(change)
            if not self.check_mode:
                change.apply()

    def defer(self, changes: Iterable[Change]) -> None:
        """For changes that wait for the node's turn in a batch. Check mode has no batches, so it shows them here."""
        changes = list(changes)
        self.result.update(pending=[str(it) for it in changes], disruptive=any(it.disruptive for it in changes))
        self.changes += changes if self.check_mode else []

    def to_json(self) -> dict[str, Any]:
        diff = [
            {"before_header": it.what, "after_header": it.what, "before": _lines(it.found), "after": _lines(it.wanted)}
            for it in self.changes
        ]
        return {"changed": bool(diff), "changes": [it.what for it in self.changes], "diff": diff, **self.result}


def state_changes(what: str, name: str, wanted: Params) -> list[Change]:
    """For what a unit reads at boot."""
    stored, wanted = load_state(name), json.loads(json.dumps(wanted))
    before, after = (json.dumps(it, indent=2, sort_keys=True) if it else "" for it in (stored, wanted))
    return [Change(what, before, after, partial(save_state, name, wanted))] if before != after else []


def run_module(options: Params, work: Callable[[Params, Outcome], None]) -> None:
    module = AnsibleModule({**options, "consent": {"type": "dict", "default": {}}}, supports_check_mode=True)
    vars(CONSENT).update(module.params["consent"])
    outcome = Outcome(module.check_mode)
    # A hardened root umask would hide what we install from users.
    os.umask(0o022)
    try:
        work(module.params, outcome)
    except (LaunchError, OSError) as error:
        module.fail_json(msg=str(error).removeprefix("error: "), **outcome.to_json())
    module.exit_json(**outcome.to_json())


def _lines(text: str) -> str:
    return text if text.endswith("\n") or not text else text + "\n"
