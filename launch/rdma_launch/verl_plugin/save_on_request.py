"""Makes a trainer that has no checkpoint callback save when the agent asks. VERL imports this in every process.

The trainer then goes on until it is stopped, shortly before the time limit.
"""

from __future__ import annotations

import os
import sys
from typing import Any

from rdma_launch.verl_plugin import STOP_VARIABLE, private

_MODULE = "verl.utils.checkpoint.checkpoint_manager"


class _OnImport:
    """Patches the module as it loads, since trainers bind its function by name. Other processes never import it."""

    def __init__(self) -> None:
        self._saved = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != _MODULE:
            return None
        others = (it for it in sys.meta_path if it is not self and hasattr(it, "find_spec"))
        spec: Any = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self.patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec

    def patch(self, module: Any) -> None:
        if callable(getattr(module, "should_save_ckpt_esi", None)):
            private.save_when(self._asked, module)

    def _asked(self) -> bool:
        """Only once: a later save could be cut off, after VERL has removed an older one to make room."""
        if self._saved or not os.path.exists(os.environ.get(STOP_VARIABLE, "")):
            return False
        self._saved = True
        return True


if _MODULE in sys.modules:
    _OnImport().patch(sys.modules[_MODULE])
else:
    sys.meta_path.insert(0, _OnImport())
