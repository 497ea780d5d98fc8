"""Makes a trainer that has no checkpoint callback save when the agent asks. VERL imports this in every process.

The trainer then goes on until it is stopped, shortly before the time limit.
"""

from __future__ import annotations

import os
from typing import Any

from rdma_launch.verl_plugin import STOP_VARIABLE, patches
from rdma_launch.verl_plugin.on_import import when_imported


def _patch(checkpoint_manager: Any) -> None:
    saved = False

    def asked() -> bool:
        """Only once: a later save could be cut off, after VERL has removed an older one to make room."""
        nonlocal saved
        if saved or not os.path.exists(os.environ.get(STOP_VARIABLE, "")):
            return False
        saved = True
        return True

    if callable(getattr(checkpoint_manager, "should_save_ckpt_esi", None)):
        patches.save_when(asked, checkpoint_manager)


when_imported("verl.utils.checkpoint.checkpoint_manager", _patch)
