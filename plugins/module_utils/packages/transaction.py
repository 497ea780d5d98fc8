"""What an install would do besides what was asked. Every install is simulated first, and refused if that harms."""

from __future__ import annotations

import contextlib
import re
import statistics
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from ..rdma_launch.errors import LaunchError, name_some
from ..rdma_launch.findings import Finding
from ..rdma_launch.host.system import Result
from .sources import Request

_FLAVOUR = r"(-(64k|rt|debug|uek))*"
_KERNEL = re.compile(rf"linux-image-.+|kernel{_FLAVOUR}(-core|-modules|-modules-core|-uki-virt)?")
_ASKS_FOR_A_KERNEL = re.compile(rf"linux-(image|generic)(-.+)?|kernel{_FLAVOUR}(-core)?(-[0-9].*)?")
_KERNEL_PATTERNS = ("linux-image-*", "kernel", "kernel-core", "kernel-*-core")
_NO_SOURCE = "Check the repository's URL and key. On a closed site, set `rdma_proxy`, `rdma_mirrors` or `bundle_file`."
# What apt or dnf printed, and what helps. The first that matches counts.
_ADVICE = {
    r"(?i)(locate package|match for argument:|find a match:).* (linux-headers|kernel\S*-devel)-": (
        "No repository has this kernel's headers. Add its release's archive (Rocky's vault, snapshot.debian.org) to "
        "`rdma_mirrors`, or update the kernel and boot it first."
    ),
    r"(?i)nothing provides dkms|match for argument: (dkms|slurm|munge)": "Enable EPEL, or add it to `rdma_mirrors`.",
    r"(?i)unmet dependencies|held packages|conflicting requests|^ Problem": (
        "The packages named above do not fit together. Look for a hold, a pin, or another repository that has them too."
    ),
    r"Bad return status for module build": "A kernel module did not build: see the make.log named above.",
    r"dpkg returned an error|Error in \S+ scriptlet": "A package's own script failed. Mend that, and run again.",
}


@dataclass(frozen=True)
class Transaction:
    """The names of the packages that would be installed (at any version, so also upgraded), and removed."""

    installs: frozenset[str]
    removes: frozenset[str]

    @classmethod
    def of_apt(cls, output: str) -> Transaction:
        """Reads what `apt-get --simulate` prints."""
        installs, removes = (re.findall(rf"^{it} ([^\s:]+)", output, re.MULTILINE) for it in ("Inst", "(?:Remv|Purg)"))
        return cls(frozenset(installs), frozenset(removes))

    @classmethod
    def of_dnf(cls, output: str) -> Transaction:
        """Reads dnf's table. A row begins with one space, and goes on further in when its name is long."""
        installs: set[str] = set()
        removes: set[str] = set()
        for heading, rows in re.findall(r"^(\w+)[\w /]*:\n((?: .*\n)+)", output, re.MULTILINE):
            names = re.findall(r"^ (\S+)", rows, re.MULTILINE)
            if heading in ("Installing", "Upgrading", "Downgrading", "Reinstalling"):
                installs.update(names)
                removes.update(re.findall(r"^\s+replacing\s+(\S+)\.\w+\s", rows, re.MULTILINE))
            elif heading == "Removing":
                removes.update(names)
        return cls(frozenset(installs), frozenset(removes - installs))


def harmless(request: Request, installed: Mapping[str, str], simulate: Callable[[Request], Transaction]) -> Request:
    """Returns the request, narrowed if need be so that the kernel and Slurm stay as they are. Otherwise it raises."""
    problems = list(side_effects(simulate(request), request, installed))
    if not problems:
        return request
    narrowed = request
    if not _asks_for_a_kernel(request):
        narrowed = replace(narrowed, forbidden=[*request.forbidden, *_KERNEL_PATTERNS])
    if slurm := [version for name, version in installed.items() if "slurm" in name]:
        narrowed = replace(narrowed, matching={"*slurm*": statistics.mode(slurm)})
    # The first answer says better what is wrong than the solver's complaint about the second.
    with contextlib.suppress(LaunchError):
        if not any(side_effects(simulate(narrowed), request, installed)):
            return narrowed
    raise LaunchError(*problems)


def side_effects(transaction: Transaction, request: Request, installed: Mapping[str, str]) -> Iterator[Finding]:
    removed = transaction.removes & set(installed)
    changed = (transaction.installs & set(installed)) - set(request.packages) | removed

    def problem(verb: str, names: list[str], fix: str) -> Finding:
        asked = name_some(list(request.packages), 3) or "what an earlier install left undone"
        return Finding(f"installing {asked} would {verb} ({name_some(sorted(names), 12)}), so it was not done", fix)

    kernel = [name for name in transaction.installs | removed if _KERNEL.fullmatch(name)]
    if kernel and not _asks_for_a_kernel(request):
        fix = "Add a repository with this kernel's own packages to `rdma_mirrors`, or update the kernel and boot it."
        yield problem("change the kernel", kernel, fix)
    slurm = [name for name in changed if "slurm" in name]
    if slurm and not any(version for name, version in request.packages.items() if "slurm" in name):
        fix = "Upgrade Slurm yourself first, the controller before the nodes, or add a mirror that has its version."
        yield problem("upgrade or remove Slurm", slurm, fix)
    if kept := [name for name in changed - removed if name in request.keep]:
        yield problem("replace the site's own", kept, "To agree, name them in `rdma_driver_extra_packages`.")
    if request.may_remove is not None and (lost := sorted(removed - {*request.may_remove, *kernel, *slurm})):
        yield problem("remove other packages", lost, "Remove them yourself, or first install versions that fit.")


def failure(shown_as: str, result: Result) -> LaunchError:
    output = f"{result.stdout}\n{result.stderr}"
    fix = next((fix for sign, fix in _ADVICE.items() if re.search(sign, output, re.MULTILINE)), _NO_SOURCE)
    return LaunchError.of(f"`{shown_as}` exited with {result.code}:\n{result.ending}", fix)


def _asks_for_a_kernel(request: Request) -> bool:
    return any(map(_ASKS_FOR_A_KERNEL.fullmatch, request.packages))
