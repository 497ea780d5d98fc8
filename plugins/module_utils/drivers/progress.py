"""How far a driver's change has come, so that a run which was cut off can finish it."""

from __future__ import annotations

from ..operating_system import boot_id
from ..rdma_launch.host.system import load_state, save_state


class Progress:
    def __init__(self, name: str) -> None:
        self._name = f"{name}-progress"

    @property
    def half_installed(self) -> bool:
        return bool(load_state(self._name).get("installing"))

    @property
    def not_loaded(self) -> bool:
        """A reboot loads it too."""
        return load_state(self._name).get("installed_in_boot") == boot_id()

    def begin(self) -> None:
        save_state(self._name, {"installing": True})

    def installed(self) -> None:
        save_state(self._name, {"installed_in_boot": boot_id()})

    def loaded(self) -> None:
        save_state(self._name, {})
