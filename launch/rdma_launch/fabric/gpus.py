"""The node's NVIDIA GPUs, and which of them this process was granted."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..util.files import entries, read
from .adapters import PCI_FUNCTION, pci_place
from .facts import Gpu

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"


def read_gpus(root: Path, environ: Mapping[str, str]) -> list[Gpu]:
    """List the GPUs that the PCI bus or the driver knows, in the order of their addresses."""
    devices = root / "sys/bus/pci/devices"
    driver = root / "proc/driver/nvidia/gpus"
    on_bus = [
        device.name
        for device in entries(devices)
        if read(device / "vendor") == _NVIDIA and (read(device / "class") or "").startswith(_DISPLAY_CLASS)
    ]
    known_to_driver = [entry.name.lower() for entry in entries(driver) if PCI_FUNCTION.fullmatch(entry.name.lower())]
    details = {address: read(driver / address / "information") or "" for address in sorted({*on_bus, *known_to_driver})}
    granted = _granted(root, details, environ.get("CUDA_VISIBLE_DEVICES"))
    return [Gpu(address, pci_place(devices / address), address in granted) for address in details]


def _granted(root: Path, details: dict[str, str], visible: str | None) -> list[str]:
    """Choose as CUDA does: number the devices that the cgroup lets us open, then apply the variable."""
    allowed = [address for address, text in details.items() if not _denied(root, text)]
    if visible is None:
        return allowed
    names = [name.strip() for name in visible.split(",")]
    if any(name.startswith("MIG-") for name in names):
        return allowed
    return [
        address
        for index, address in enumerate(allowed)
        if str(index) in names or any(name.startswith("GPU-") and name in details[address] for name in names)
    ]


def _denied(root: Path, details: str) -> bool:
    minor = re.search(r"Device Minor:\s*([0-9]+)", details)
    if not minor or not os.path.exists(root / "dev/null"):
        return False
    return not os.access(root / f"dev/nvidia{minor[1]}", os.R_OK)
