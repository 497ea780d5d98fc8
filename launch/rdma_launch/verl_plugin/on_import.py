"""Patches one of VERL's modules as it loads. Most of a job's processes never import it, and so are spared the time."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch` with the module, before any other module can bind its names. Each module takes one patch."""
    if name in sys.modules:
        patch(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, patch))


class _Finder:
    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._name:
            return None
        others = (it for it in sys.meta_path if it is not self and hasattr(it, "find_spec"))
        spec: Any = next(filter(None, (it.find_spec(name, path, target) for it in others)), None)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec
