"""How the shared folder is mounted, and what on a host stands in its way."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..module_utils.rdma_launch.errors import name_some
from ..module_utils.rdma_launch.findings import Finding
from .variables import Settings

_SAFE_FLAGS = ("nosuid", "nodev")
_NFS = ("nfs", "nfs4")


def mount_options(given: str) -> str:
    """Add `nosuid` and `nodev`, unless the options speak of them already."""
    options = given.split(",")
    return ",".join([*options, *(it for it in _SAFE_FLAGS if not {it, it.removeprefix("no")} & set(options))])


def remount_commands(found: Mapping[str, Any], path: str, options: str) -> list[list[str]]:
    """Give a live mount the safe flags that it lacks. A bind remount leaves open files and the NFS session alone."""
    flags = found["mount"]["flags"] if found["mount"] else _SAFE_FLAGS
    lacking = [it for it in _SAFE_FLAGS if it in options.split(",") and it not in flags]
    return [["mount", "-o", ",".join(["remount", "bind", *flags, *lacking]), path]] if lacking else []


def shared_folder_problems(it: Settings, groups: Sequence[str], found: Mapping[str, Any] | None) -> Iterator[Finding]:
    """Find where mounting or exporting the folder would hide or override something of the site's."""
    if found is None:
        return
    if "controller" in groups and not it["shared_folder_source"]:
        yield from _export_problems(it["shared_folder_path"], found)
    else:
        yield from _mount_problems(it["shared_folder_path"], it["shared_folder_source"], found)


def _mount_problems(path: str, source: str | None, found: Mapping[str, Any]) -> Iterator[Finding]:
    mount, fix = (
        found["mount"],
        "If the site shares it already, unset `shared_folder_path`. If not, choose another path.",
    )
    # A new source waits for the next boot, so our unit's mount may still be of the old one.
    expected = mount and mount["type"] in _NFS and (found["has_unit"] or mount["source"] == source)
    if found["link_to"]:
        yield Finding(f"`shared_folder_path` is {path}, which leads to {found['link_to']}", "Give a path with no link.")
    elif mount and not expected:
        yield Finding(f"`shared_folder_path` is {path}, where {mount['source']} ({mount['type']}) is mounted", fix)
    elif found["in_fstab"] and not found["has_unit"]:
        yield Finding(f"`shared_folder_path` is {path}, which /etc/fstab mounts", fix)
    elif found["holds_files"]:
        message = f"`shared_folder_path` is {path}, which holds files that the mount would hide"
        yield Finding(message, "Move them away, or choose another path.")


def _export_problems(path: str, found: Mapping[str, Any]) -> Iterator[Finding]:
    if found["overlapping_exports"] and not found["exported_by_us"]:
        message = f"exporting {path} would override the site's export of {name_some(found['overlapping_exports'], 3)}"
        yield Finding(message, "Name the site's export in `shared_folder_source`, or choose another path.")
    if found["unlisted_exports"]:
        message = f"it exports {name_some(found['unlisted_exports'], 3)} by hand, which `exportfs -r` would end"
        yield Finding(message, "List that in /etc/exports, or end it with `exportfs -u`.")
