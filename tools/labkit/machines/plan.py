"""Which machines a lab has, and their addresses."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path

# eth0 is for management, and has its address from the start. eth1 and eth2 are the rails, and start down.
INTERFACES = ("eth0", "eth1", "eth2")
ADMIN_ADDRESS = "10.77.0.1"
MIRROR_URL = f"http://{ADMIN_ADDRESS}:8080"
MARKER = "machines.json"


@dataclass(frozen=True)
class Plan:
    folder: Path
    kind: str  # guests or containers
    count: int
    image: str

    @classmethod
    def load(cls, folder: Path) -> Plan:
        return cls(folder, **json.loads((folder / MARKER).read_text()))

    def write(self) -> None:
        (self.folder / MARKER).write_text(json.dumps({k: v for k, v in asdict(self).items() if k != "folder"}))

    @property
    def names(self) -> list[str]:
        return [f"m{number}" for number in range(1, self.count + 1)]

    @property
    def cgroup_name(self) -> str:
        return f"rdma-lab-{self.folder.stat().st_ino}"


def address(name: str, network: int = 0) -> str:
    return f"10.{77 + network}.0.{10 + int(name[1:])}"
