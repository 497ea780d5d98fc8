"""The rails' settings in the terms of systemd-networkd, which netplan configures too.

A link that networkd does not manage needs none: it is left alone, and our rules are of the kind that networkd spares.
"""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path

from ..util.files import entries, read
from .links import LinkSettings
from .system import attempt

UNIT = "systemd-networkd"
# A file in an earlier folder hides one of the same name in a later one.
FOLDERS = tuple(Path(top, "systemd/network") for top in ("/etc", "/run", "/usr/local/lib", "/usr/lib"))
# Drop-ins are read in the order of their names, and the last value counts.
_DROP_IN = "zz-rdma-launch.conf"
_HEADER = "# Written by rdma-launch, from the inventory.\n"
_IDENTIFYING = {".network": ("Name", "PermanentMACAddress"), ".link": ("OriginalName", "PermanentMACAddress")}

# Each path's text, or the target of a symbolic link.
Files = dict[str, "str | Path"]


@dataclass(frozen=True)
class SiteFiles:
    """Names the site's files that apply to one link."""

    network: str | None = None
    link: str | None = None


def parse_status(text: str) -> dict[str, SiteFiles]:
    """Read each link's files from the output of `networkctl status`."""
    _, *parts = re.split(r"^(?:[*●] )?[0-9]+: (\S+)[ \t]*$", text, flags=re.MULTILINE)
    found = {}
    for name, block in zip(parts[::2], parts[1::2]):
        files = dict(re.findall(r"^ *(Network|Link) File: (/.*\S)", block, re.MULTILINE))
        managed = not re.search(r"^ *State: .*\(unmanaged\)", block, re.MULTILINE)
        found[name] = SiteFiles(files.get("Network") if managed else None, files.get("Link"))
    return found


def files_in_use(*names: str) -> dict[str, SiteFiles]:
    """Ask the running networkd, about these links or else about all. The question would start one that is stopped."""
    return parse_status(attempt(["networkctl", "status", "--full", "--lines=0", *(names or ["--all"])]).stdout)


def site_files(name: str) -> SiteFiles:
    """Find the site's files for a link, also behind an alias of ours."""
    found = files_in_use(name).get(name, SiteFiles())
    if found.network and found.network.endswith(_alias_ending(name)) and os.path.islink(found.network):
        return SiteFiles(os.readlink(found.network), found.link)
    return found


def wanted_files(link: LinkSettings, site: SiteFiles) -> Files:
    """Give the files that add this link's settings to the site's."""
    files: Files = {}
    # udev applies a .link file again at each `netplan apply`.
    if link.mtu and site.link and "MTUBytes" in _section(Path(site.link), "Link") and _for_one_link(Path(site.link)):
        files[_drop_in(Path(site.link).name)] = f"{_HEADER}[Link]\nMTUBytes={link.mtu}\n"
    if not site.network or not os.path.exists(site.network) or not (link.mtu or link.address):
        return files
    network = Path(site.network)
    if _for_one_link(network):
        return {**files, _drop_in(network.name): _HEADER + _settings(link)}
    # A drop-in would give the address to every link that the file matches. So this link gets an alias of the file,
    # which follows the site's edits and sorts just ahead of it, and the drop-in narrows that alias.
    alias = network.stem + _alias_ending(link.name)
    files[_drop_in(alias)] = f"{_HEADER}[Match]\nName=\nName={link.name}\n\n{_settings(link)}"
    files.update({str(FOLDERS[0] / f"{alias}.d" / it.name): it for it in _site_drop_ins(network)})
    # Last, since without the drop-in it matches every link.
    return {**files, str(FOLDERS[0] / alias): network}


def _settings(link: LinkSettings) -> str:
    sections = [f"[Link]\nMTUBytes={link.mtu}\n"] if link.mtu else []
    if link.address:
        address = ipaddress.IPv4Interface(link.address)
        # With the protocol that `ip` gives, networkd takes over the live routes in place of replacing them.
        route = f"[Route]\nTable={link.table}\nProtocol=boot\n"
        # systemd 252 gives up the whole link if a live address has another broadcast address than its files.
        sections.append(f"[Address]\nAddress={address}\nBroadcast={link.broadcast or 'no'}\n")
        sections.append(f"{route}Destination={address.network}\nScope=link\nPreferredSource={address.ip}\n")
        if link.gateway:
            sections.append(f"{route}Gateway={link.gateway}\n")
    return "\n".join(sections)


def _alias_ending(name: str) -> str:
    return f"-rdma-launch-{name}.network"


def _drop_in(file_name: str) -> str:
    return str(FOLDERS[0] / f"{file_name}.d" / _DROP_IN)


def _site_drop_ins(file: Path) -> list[Path]:
    by_name = {it.name: it for folder in reversed(FOLDERS) for it in entries(folder / f"{file.name}.d")}
    return [by_name[name] for name in sorted(by_name) if name.endswith(".conf") and name != _DROP_IN]


def _section(file: Path, title: str) -> dict[str, list[str]]:
    """Read the words of each key in one section of a file and of its drop-ins. An empty value clears a key."""
    words: dict[str, list[str]] = {}
    for path in (file, *_site_drop_ins(file)):
        inside = False
        for line in (read(path) or "").replace("\\\n", " ").splitlines():
            key, _, value = (it.strip() for it in line.partition("="))
            if key.startswith("["):
                inside = key == f"[{title}]"
            elif inside:
                words[key] = [*words.get(key, []), *value.split()] if value else []
    return words


def _for_one_link(file: Path) -> bool:
    match = _section(file, "Match")
    return any(re.fullmatch(r"[\w.:-]+", " ".join(match.get(key, []))) for key in _IDENTIFYING.get(file.suffix, ()))
