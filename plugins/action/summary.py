"""Ends a dry run with what it would change on each host."""

from __future__ import annotations

from typing import Any

from ansible.plugins.action import ActionBase

from ..plugin_utils.summary import noted, render


class ActionModule(ActionBase):
    _requires_connection = False

    def run(self, tmp: None = None, task_vars: Any = None) -> dict[str, Any]:
        super().run(tmp, task_vars)
        self._display.display(f"\n{render(noted(), self._task.args['hosts'], task_vars['ansible_play_hosts'])}\n")
        return {}
