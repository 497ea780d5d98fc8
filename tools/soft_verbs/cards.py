"""Made-up cards, and the sysfs in which NCCL, the kit and the software libibverbs all find them."""

from __future__ import annotations

import ipaddress
import os
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

_GID_TABLE_SIZE = 8
_VENDOR_OF_DRIVER = {"mlx5_core": "0x15b3", "bnxt_en": "0x14e4"}
_PCI_FILES = {
    "device": "0x1021",
    "subsystem_device": "0x0041",
    "max_link_speed": "32.0 GT/s PCIe",
    "max_link_width": "16",
    "numa_node": "-1",
}


@dataclass(frozen=True)
class Card:
    """A card with one port, on a PCI root of its own."""

    name: str
    # A RoCE port's IP addresses, in the order of its GID table, where None leaves a hole. InfiniBand has none.
    addresses: Sequence[str | None] = ()
    # 400 Gb/s, or else 25.
    fast: bool = True
    driver: str = "mlx5_core"


def write_cards(sysfs: Path, cards: Sequence[Card], node_number: int) -> None:
    """Add the cards to a folder that stands for /sys."""
    for index, card in enumerate(cards):
        root_bus, bus = f"0000:{0x18 + 0x10 * index:02x}", f"0000:{0x19 + 0x10 * index:02x}"
        bridge = sysfs / f"devices/pci{root_bus}/{root_bus}:01.0"
        function = bridge / f"{bus}:00.0"
        vendor = _VENDOR_OF_DRIVER[card.driver]
        for folder, kind in ((bridge, "0x060400"), (function, "0x020700")):
            _write(folder, {**_PCI_FILES, "class": kind, "vendor": vendor, "subsystem_vendor": vendor})
        (function / "subsystem").symlink_to("/sys/bus/pci")
        (function / "driver").symlink_to(f"/sys/bus/pci/drivers/{card.driver}")
        # NCCL finds a function through its bus.
        (bridge / "pci_bus" / bus).mkdir(parents=True)
        _link(sysfs / "class/pci_bus" / bus, bridge / "pci_bus" / bus)
        device = function / "infiniband" / card.name
        _write(device, _device_files(card, node_number * 16 + index))
        _link(device / "device", function)
        _link(sysfs / "class/infiniband" / card.name, device)


def mount_cards(folder: Path, cards: Sequence[Card], node_number: int, peer_memory: bool) -> None:
    """Add the cards to /sys and /dev. The caller must be in mount and network namespaces of its own."""
    _mount("-t", "sysfs", "sysfs", "/sys")
    sysfs = folder / "sys"
    _mirror(Path("/sys/devices").iterdir(), sysfs / "devices")
    # Only the links: reading some of the files there has effects, such as making a zram device.
    for real in filter(Path.is_symlink, Path("/sys/class").glob("*/*")):
        if not real.parent.name.startswith("infiniband"):
            copy = sysfs / real.relative_to("/sys")
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.symlink_to(os.readlink(real))
    _mirror((it for it in Path("/sys/module").glob("nvidia*") if it.name != "nvidia_peermem"), sysfs / "module")
    if peer_memory:
        _write(sysfs / "module/nvidia_peermem", {"version": "1"})
    write_cards(sysfs, cards, node_number)
    for part in ("devices", "class", "module"):
        _mount("--rbind", sysfs / part, f"/sys/{part}")

    # A /dev of links, so that nothing is made in the machine's own.
    real_dev = folder / "dev"
    real_dev.mkdir()
    _mount("--rbind", "/dev", real_dev)
    _mount("-t", "tmpfs", "dev", "/dev")
    for real in real_dev.iterdir():
        if real.name != "infiniband":
            Path("/dev", real.name).symlink_to(real)
    _write(Path("/dev/infiniband"), {f"uverbs{index}": "" for index in range(len(cards))})


def _device_files(card: Card, identity: int) -> dict[str, str]:
    files = {
        "hca_type": "MT4129" if card.fast else "MT4127",
        "fw_ver": "28.39.1002",
        "node_type": "1: CA",
        "sys_image_guid": f"{identity:x}",
        "fault": "",
        "ports/1/state": "4: ACTIVE",
        "ports/1/phys_state": "5: LinkUp",
        "ports/1/rate": "400 Gb/sec (4X NDR)" if card.fast else "25 Gb/sec (1X EDR)",
        "ports/1/link_layer": "Ethernet" if card.addresses else "InfiniBand",
        "ports/1/lid": hex(0 if card.addresses else identity),
    }
    versions = ["IB/RoCE v1", "RoCE v2"] if card.addresses else ["IB/RoCE v1"]
    table = [(address, version) for address in (f"fe80::{identity:x}", *card.addresses) for version in versions]
    files.update({f"ports/1/gids/{index}": _gid("::") for index in range(_GID_TABLE_SIZE)})
    for index, (address, version) in enumerate(table):
        if address:
            files[f"ports/1/gids/{index}"] = _gid(address)
            files[f"ports/1/gid_attrs/types/{index}"] = version
    return files


def _gid(address: str) -> str:
    return ipaddress.IPv6Address(address if ":" in address else f"::ffff:{address}").packed.hex(":", 2)


def _mirror(real_folders: Iterable[Path], into: Path) -> None:
    into.mkdir(parents=True)
    for real in real_folders:
        (into / real.name).mkdir()
        _mount("--rbind", real, into / real.name)


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


def _link(link: Path, target: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    if not link.is_symlink():
        link.symlink_to(os.path.relpath(target, link.parent))


def _mount(*arguments: str | Path) -> None:
    subprocess.run(["mount", *arguments], check=True)
