"""Which system this is, and which are supported."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from .rdma_launch.util.files import read

# Each supported system, with the kernel series that it ships. NVIDIA builds and tests its drivers for that one.
STOCK_KERNELS = {"ubuntu22.04": "5.15", "ubuntu24.04": "6.8", "debian12": "6.1", "debian13": "6.12", "rhel9": "5.14"}
_REBUILDS_OF_RHEL = ("rhel", "rocky", "almalinux")


@dataclass(frozen=True)
class System:
    distribution: str
    version: str
    kernel: str
    architecture: str

    @classmethod
    def here(cls) -> System:
        fields = dict(re.findall(r'^(\w+)="?([^"\n]*)', read(Path("/etc/os-release")) or "", re.MULTILINE))
        kernel = read(Path("/proc/sys/kernel/osrelease")) or ""
        return cls(fields.get("ID", "unknown"), fields.get("VERSION_ID", ""), kernel, os.uname().machine)

    @property
    def family(self) -> str:
        return "redhat" if self.distribution in _REBUILDS_OF_RHEL else "debian"

    @property
    def name(self) -> str:
        return f"rhel{self.version.partition('.')[0]}" if self.family == "redhat" else self.distribution + self.version

    def headers_of(self, kernel: str) -> str:
        """The package with a kernel's headers. RHEL's flavours, such as +64k, have packages of their own."""
        if self.family != "redhat":
            return f"linux-headers-{kernel}"
        release, _, flavour = kernel.partition("+")
        return f"kernel-{flavour}-devel-{release}" if flavour else f"kernel-devel-{release}"


def numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"[0-9]{1,9}", version)))


def boot_id() -> str:
    return read(Path("/proc/sys/kernel/random/boot_id")) or ""
