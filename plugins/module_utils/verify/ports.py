"""The rails: what the probe finds, what the tools say, and the PCIe path to the GPUs."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from ..rdma_launch.causes import PCIE_ACS_IOMMU, RDMA_USERSPACE_MISSING
from ..rdma_launch.fabric.facts import EFA, INFINIBAND, ROCE, Gpu, Port
from ..rdma_launch.findings import Finding
from ..rdma_launch.host.policy import Policy, interface_of
from ..rdma_launch.host.system import attempt
from ..rdma_launch.util.files import read, read_count
from .outputs import bridges_with_acs, devinfo_mtus, ibstat_states, ibstatus_states

_TOOL_TIMEOUT_S = 60
_ROCE_HEADER_BYTES = 96
_LIBRARY_FOLDERS = ("opt/amazon/ofi-nccl/lib*", "opt/aws-ofi-nccl/lib*", "usr/local/lib*", "usr/lib*")


def tool_findings(rails: list[Port], policy: Policy, root: Path = Path("/")) -> Iterator[Finding]:
    """sysfs is the kernel's view. The tools go through the libraries that jobs use."""
    result = attempt(["ibv_devinfo"], _TOOL_TIMEOUT_S)
    mtus = devinfo_mtus(result.stdout)
    for port in rails:
        wanted = _rdma_mtu(port, policy, root)
        if port.name not in mtus:
            message = f"{port.name}: ibv_devinfo cannot open it. {result.stderr.strip()[-200:]}".strip()
            yield Finding(message, "Install the card's provider; run site.yml.", id=RDMA_USERSPACE_MISSING)
        elif port.active and port.kind != EFA and mtus[port.name] < wanted:
            fix = "Raise the subnet manager's MTU." if port.kind == INFINIBAND else "Run site.yml to set `roce_mtu`."
            yield Finding(f"{port.name}: RDMA's MTU is {mtus[port.name]}, expected {wanted}.", fix, id="mtu-low")
    if policy.fabric == EFA:
        return
    for tool, parse in [("ibstat", ibstat_states), ("ibstatus", ibstatus_states)]:
        result = attempt([tool], _TOOL_TIMEOUT_S)
        states = parse(result.stdout)
        for port in rails:
            if port.active and states.get(port.name) != "ACTIVE":
                said = (
                    f"shows it {states[port.name]}"
                    if port.name in states
                    else f"does not show it: {result.stderr.strip()[-200:]}"
                )
                yield Finding(
                    f"{port.name}: is active, but {tool} {said}", "See dmesg: the link may flap.", id="tools-disagree"
                )


def _rdma_mtu(port: Port, policy: Policy, root: Path) -> int:
    """Give the largest RDMA MTU that fits the policy's MTU or, where that is left as found, the interface's own."""
    if policy.fabric != ROCE:
        return 4096
    mtu = policy.mtu or read_count(root / f"sys/class/net/{interface_of(port, root)}/mtu") or 1500
    return min(4096, 1 << (mtu - _ROCE_HEADER_BYTES).bit_length() - 1)


def efa_findings(root: Path) -> Iterator[Finding]:
    if (result := attempt(["fi_info", "-p", "efa"], _TOOL_TIMEOUT_S, efa_path())).code:
        message = f"libfabric finds no EFA provider: {result.ending[-200:]}"
        yield Finding(message, "Install libfabric with AWS's EFA installer.", id=RDMA_USERSPACE_MISSING)
    if not any(
        next(root.glob(f"{folder}/{depth}libnccl-net*.so"), None) for folder in _LIBRARY_FOLDERS for depth in ("", "*/")
    ):
        message = "NCCL's plug-in for EFA is not on this host, so NCCL uses TCP unless the job brings it."
        yield Finding(
            message, "Install aws-ofi-nccl, with AWS's EFA installer.", id="efa-plugin-missing", severity="warning"
        )


def efa_path() -> dict[str, str]:
    return {"PATH": "/opt/amazon/efa/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"}


def pcie_findings(rails: list[Port], gpus: list[Gpu], root: Path) -> Iterator[Finding]:
    devices = {port.device: root / "sys/class/infiniband" / port.device / "device" for port in rails}
    devices.update({f"GPU {gpu.address}": root / "sys/bus/pci/devices" / gpu.address for gpu in gpus})
    for name, device in devices.items():
        width, widest = read_count(device / "current_link_width"), read_count(device / "max_link_width")
        speed, fastest = read(device / "current_link_speed"), read(device / "max_link_speed")
        # A virtual function shows 0, or 255 for unknown.
        if width and widest and width < widest <= 32:
            fix = "Reseat the card, and check the slot's width."
            yield Finding(f"{name}: its PCIe link is x{width}, not x{widest}.", fix, id="pcie-narrow")
        # An idle GPU slows its link on purpose.
        elif speed and fastest and speed != fastest and "GT/s" in speed and not name.startswith("GPU"):
            fix = "Check the slot's generation, and the BIOS."
            yield Finding(
                f"{name}: its PCIe link runs at {speed}, not {fastest}.", fix, id="pcie-slow", severity="warning"
            )


def acs_findings(rails: list[Port], gpus: list[Gpu], root: Path) -> Iterator[Finding]:
    between: set[str] = set()
    for port in rails:
        for gpu in gpus:
            shared = sum(ours == theirs for ours, theirs in zip(port.pci.path, gpu.pci.path))
            # Below one root port. Other bridges may keep ACS.
            between.update([*port.pci.path[shared:-1], *gpu.pci.path[shared:-1]] if shared > 1 else [])
    # A virtual machine needs it.
    if not between or " hypervisor" in (read(root / "proc/cpuinfo") or ""):
        return
    result = attempt(["lspci", "-D", "-vvv"], _TOOL_TIMEOUT_S)
    if result.code:
        yield Finding(
            f"ACS cannot be read: {result.ending[-200:]}", "Install pciutils.", id="acs-unknown", severity="warning"
        )
    elif bridges := sorted(between & bridges_with_acs(result.stdout)):
        fix = f"Turn ACS off in the BIOS. Until the next boot: setpci -s {bridges[0]} ECAP_ACS+0x6.w=0000"
        yield Finding(f"ACS is on between GPU and NIC, at {', '.join(bridges)}.", fix, id=PCIE_ACS_IOMMU)
