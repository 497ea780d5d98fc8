"""Filters for what the controller serves to the members: the shared folder and the time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..plugin_utils.networks import clients_of
from ..plugin_utils.shared_folder import mount_options, remount_commands


class FilterModule:
    def filters(self) -> dict[str, Callable[..., Any]]:
        return {it.__name__: it for it in (clients_of, mount_options, remount_commands)}
