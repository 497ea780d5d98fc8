"""The kernels that a driver must fit, and whether its modules are there for each."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..operating_system import System, numbers
from ..packages.sources import INSTALL_TIMEOUT_S
from ..rdma_launch.errors import LaunchError, name_some
from ..rdma_launch.host.system import attempt, has, run
from ..rdma_launch.util.files import entries, read, tail
from .secure_boot import enforces_signatures

DKMS = Path("/var/lib/dkms")
BOOT = Path("/boot")


@dataclass(frozen=True)
class DriverModules:
    """How to know a driver's kernel modules."""

    title: str
    # For each module, the names that it may have.
    names: Sequence[Sequence[str]]
    # A pattern for the driver's name in DKMS.
    source: str


OFED_MODULES = DriverModules("NVIDIA's RDMA driver", [["mlx5_core"], ["mlx5_ib"]], r"mlnx-(ofed-|ofa_)kernel")
GPU_MODULES = DriverModules(
    "the GPU driver",
    [[f"nvidia{kind}{part}" for kind in ("", "-current", "-current-open")] for part in ("", "-uvm")],
    r"nvidia(-current)?(-open)?",
)


def next_kernel(running: str, boot: Path = BOOT) -> str:
    """The release that the next boot starts: GRUB's default, or else the newest."""
    present = [it.name.removeprefix("vmlinuz-") for it in entries(boot) if re.match(r"vmlinuz-[1-9]", it.name)]
    # Such a node boots from the network, whatever its disk holds.
    if not present or (running not in present and not (boot / "grub").is_dir() and not has("grubby")):
        return running
    chosen = attempt(["grubby", "--default-kernel"]).stdout if has("grubby") else _grub_default(boot / "grub")
    release = chosen.strip().rpartition("vmlinuz-")[2]
    return release if release in present else max(present, key=numbers)


def _grub_default(folder: Path) -> str:
    """The default entry's kernel file, in a menu as grub-mkconfig writes it."""
    menu = read(folder / "grub.cfg") or ""
    saved = dict(re.findall(r"^(\w+)=(.+)$", read(folder / "grubenv") or "", re.MULTILINE))
    default = ["0", *re.findall(r'^\s*set default="(.*)"', menu, re.MULTILINE)][-1]
    default = saved.get("next_entry") or (saved.get("saved_entry", "0") if "saved_entry" in default else default)
    for depth, step in enumerate(default.split(">")):
        items = re.split(rf"^\t{{{depth}}}(?:menuentry|submenu) ", menu, flags=re.MULTILINE)[1:]
        named = [it for number, it in enumerate(items) if step == str(number) or f"'{step}'" in it.partition("\n")[0]]
        if not named:
            # As GRUB does, when it cannot find the entry.
            break
        menu = named[0]
    found = re.search(r"^\s*linux\w*\s+(\S+)", menu, re.MULTILINE)
    return found[1] if found else ""


def target_kernels(system: System) -> list[str]:
    return list(dict.fromkeys([system.kernel, next_kernel(system.kernel)]))


def build_packages(system: System, installed: Mapping[str, str], with_dkms: bool) -> list[str]:
    """What building for those kernels needs, by exact version, since any other version brings its own kernel."""
    names = [system.headers_of(kernel) for kernel in target_kernels(system)]
    if with_dkms and system.family == "redhat":
        # EPEL's dkms needs it, and a host can have only one.
        matched = system.headers_of(system.kernel).replace("-devel-", "-devel-matched-")
        names += [] if re.sub(r"(?<=-matched)-.*", "", matched) in installed else [matched]
    elif with_dkms:
        # DOCA's packages use it, and do not depend on it.
        names.append("make")
    return [name for name in names if name not in installed]


def dkms_sources(driver: DriverModules) -> list[str]:
    """Each as NAME/VERSION."""
    folders = (it for it in entries(DKMS) if re.fullmatch(driver.source, it.name))
    return [f"{folder.name}/{it.name}" for folder in folders for it in entries(folder) if _is_source(it)]


def _is_source(folder: Path) -> bool:
    return not folder.is_symlink() and (folder / "source").exists()


def require_modules(driver: DriverModules, version: str, kernels: Sequence[str]) -> None:
    """Vendors' packages hide a failed build, and build for the running kernel alone. So this builds what is missing."""
    for kernel in kernels:
        sources = [it for it in dkms_sources(driver) if _same_release(it.partition("/")[2], version)]
        said = ""
        for source in sources if _fault(driver, version, kernel) else ():
            said += _build(source, kernel)
        if fault := _fault(driver, version, kernel):
            raise LaunchError.of(
                f"{driver.title} is not ready for kernel {kernel}: {fault}. Nothing was restarted or rebooted{said}",
                "Choose a driver version that supports this kernel, or mend the build, and run again. "
                "Until then, do not reboot the node.",
            )


def _build(source: str, kernel: str) -> str:
    """Returns what went wrong, if anything."""
    for step in ("build", "install"):
        if (result := attempt(["dkms", step, "--force", source, "-k", kernel], INSTALL_TIMEOUT_S)).code:
            log = tail(DKMS / source / "build/make.log", 1500).decode(errors="replace")
            return "\n".join(["", *result.stderr.splitlines()[-3:], *log.splitlines()[-8:]])
    return ""


def _fault(driver: DriverModules, version: str, kernel: str) -> str | None:
    for names in driver.names:
        if not (module := _module(names, kernel)):
            return f"its {names[0]} was not built"
        if not _same_release(module.get("version", version), version):
            return f"{module['filename']} is of version {module['version']}, not {version}"
        if enforces_signatures() and "sig_id" not in module and "signer" not in module:
            return f"{module['filename']} is unsigned, and this kernel loads only signed modules"
    return None


def _same_release(found: str, wanted: str) -> bool:
    """Either may be the longer: DKMS knows 24.10-3.2.5.0 as 24.10.OFED.24.10.3.2.5.1."""
    return all(ours == theirs for ours, theirs in zip(numbers(found), numbers(wanted)))


def _module(names: Sequence[str], kernel: str) -> dict[str, str]:
    """The fields of the module that modprobe would load, unless that is the kernel's own."""
    for name in names:
        fields = dict(re.findall(r"^(\w+): *(.*)$", attempt(["modinfo", "-k", kernel, name]).stdout, re.MULTILINE))
        path = fields.get("filename", "")
        # Ubuntu keeps its prebuilt GPU modules beside the kernel's own.
        if path.startswith("/") and not re.search(rf"/{re.escape(kernel)}/kernel/(?!nvidia)", path):
            return fields
    return {}


def require_safe_reboot(system: System, replaced: DriverModules) -> None:
    """A reboot into another kernel must not cost the node any other module that was added to this one."""
    if (kernel := next_kernel(system.kernel)) == system.kernel:
        return
    others = [it.names[0] for it in (OFED_MODULES, GPU_MODULES) if it != replaced]
    lost = {names[0] for names in others if _module(names, system.kernel) and not _module(names, kernel)}
    built = [set(re.findall(r"^([^\s/,]+).*: installed", _dkms_status(it), re.M)) for it in (system.kernel, kernel)]
    lost |= {name for name in built[0] - built[1] if not _belongs_to(replaced, name)}
    if lost:
        raise LaunchError.of(
            f"a reboot would start kernel {kernel}, which lacks {name_some(sorted(lost))}, so there was none",
            f"Install its headers and run `dkms autoinstall -k {kernel}`, or make {system.kernel} the default.",
        )


def _dkms_status(kernel: str) -> str:
    return "\n".join(line for line in attempt(["dkms", "status", "-k", kernel]).stdout.splitlines() if kernel in line)


def _belongs_to(driver: DriverModules, source: str) -> bool:
    extras = r"|iser|isert|srp|knem|xpmem|kernel-mft(-dkms)?|mlnx-.*" if driver == OFED_MODULES else ""
    return re.fullmatch(driver.source + extras, source) is not None


def rebuild_initramfs(kernels: Sequence[str]) -> None:
    """Or the next boot would load the old modules from it."""
    for kernel in (it for it in kernels if (BOOT / f"vmlinuz-{it}").exists()):
        if has("dracut"):
            run("dracut", "--force", "--kver", kernel, timeout_s=INSTALL_TIMEOUT_S)
        elif has("update-initramfs"):
            run("update-initramfs", "-u", "-k", kernel, timeout_s=INSTALL_TIMEOUT_S)
