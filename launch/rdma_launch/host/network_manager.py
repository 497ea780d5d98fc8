"""The rails' settings in NetworkManager's terms.

A profile has no drop-ins, and the site's are not ours to edit. So a link with a profile gets its MTU as a default, and
the rest from a dispatcher script. An addressed link with none is unmanaged, or each failed DHCP would flush it.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..util.files import read
from .links import LinkSettings
from .system import attempt, run

UNIT = "NetworkManager"
CONF = "/etc/NetworkManager/conf.d/90-rdma-launch.conf"
DISPATCHER_SCRIPT = "/etc/NetworkManager/dispatcher.d/90-rdma-launch"
FOLDERS = tuple(Path(top, "NetworkManager/conf.d") for top in ("/etc", "/run", "/usr/lib"))
MAIN_CONF = Path("/etc/NetworkManager/NetworkManager.conf")
UNMANAGED, NO_CARRIER, CONNECTED = 10, 20, 100
# That of the "Wired connection" which NetworkManager makes up for a card with no profile.
_MADE_UP_PRIORITY = "-999"
_PROFILE_FIELDS = (
    "connection.uuid,connection.interface-name,connection.autoconnect,connection.autoconnect-priority,"
    "802-3-ethernet.mac-address,ipv4.method"
)


@dataclass(frozen=True)
class Device:
    """Holds NetworkManager's view of one link."""

    state: int
    # NetworkManager only watches a link that something else has configured.
    external: bool = False
    mac: str = ""
    profile: str = ""


def parse_records(text: str) -> list[dict[str, str]]:
    """Read the records of `nmcli --terse ... show`, which blank lines part."""
    records = ([line.partition(":") for line in block.splitlines()] for block in text.split("\n\n"))
    return [{key: value for key, _, value in lines} for lines in records if lines]


def devices() -> dict[str, Device]:
    """List the links that NetworkManager sees; none, if it does not run."""
    fields = "GENERAL.DEVICE,GENERAL.STATE,GENERAL.HWADDR,GENERAL.CON-UUID"
    return {
        it["GENERAL.DEVICE"]: Device(
            int(state[0]), "externally" in it["GENERAL.STATE"], it["GENERAL.HWADDR"], it.get("GENERAL.CON-UUID", "")
        )
        for it in parse_records(attempt(["nmcli", "--terse", "--fields", fields, "device", "show"]).stdout)
        if (state := re.match(r"[0-9]+", it.get("GENERAL.STATE", "")))
    }


def automatic_profiles() -> list[dict[str, str]]:
    """List the profiles that NetworkManager activates by itself."""
    uuids = run("nmcli", "--get-values", "UUID", "connection", "show").split()
    if not uuids:
        return []
    shown = attempt(["nmcli", "--terse", "--fields", _PROFILE_FIELDS, "connection", "show", *uuids]).stdout
    return [it for it in parse_records(shown) if it.get("connection.autoconnect") == "yes"]


def site_profile(name: str, device: Device | None, profiles: Sequence[dict[str, str]], known: str = "") -> str | None:
    """Give the UUID of the profile by which the site configures this link, if it does."""
    if device and device.state == CONNECTED and not device.external:
        return device.profile
    untried = device is None or device.state == NO_CARRIER
    for profile in profiles:
        uuid, mac = profile["connection.uuid"], profile.get("802-3-ethernet.mac-address")
        bound = profile["connection.interface-name"] == name or (device and mac and mac == device.mac)
        stored = profile["connection.autoconnect-priority"] != _MADE_UP_PRIORITY
        # Installers leave a DHCP profile for every card. One that has a cable and gets no lease configures nothing.
        if uuid == known or (bound and stored and (untried or profile.get("ipv4.method") != "auto")):
            return uuid
    return None


def will_activate(name: str, uuid: str) -> bool:
    """Say whether this profile has yet to come up on this link."""
    device = devices().get(name)
    if device and device.state in (UNMANAGED, CONNECTED):
        return False
    return attempt(["nmcli", "--get-values", "connection.autoconnect", "connection", "show", uuid]).stdout == "yes\n"


def unmanaged_by_us() -> list[str]:
    """List the links that our file has NetworkManager leave alone."""
    section = re.search(r"\[device-rdma-launch\]\nmatch-device=(.*)", read(Path(CONF)) or "")
    return [it.removeprefix("interface-name:") for it in section[1].split(",")] if section else []


def set_managed(name: str, managed: bool) -> None:
    """Tell the running NetworkManager about this one link, which a reload of its settings would not."""
    run("nmcli", "device", "set", "ifname", name, "managed", "yes" if managed else "no")


def wanted_files(managed: Sequence[LinkSettings], unmanaged: Collection[str], restore: Sequence[str]) -> dict[str, str]:
    """Give our two files. `restore` is the command that sets a link again, given its name."""
    sections = [
        f"[connection-rdma-launch-{link.name}]\nmatch-device=interface-name:{link.name}\nethernet.mtu={link.mtu}\n"
        for link in managed
        if link.mtu
    ]
    if unmanaged:
        names = ",".join(f"interface-name:{name}" for name in unmanaged)
        sections.append(f"[device-rdma-launch]\nmatch-device={names}\nmanaged=0\n")
    files = {CONF: "\n".join(sections)} if sections else {}
    if managed:
        files[DISPATCHER_SCRIPT] = (
            "#!/bin/sh\n# Written by rdma-launch. It adds a rail's settings to those of its profile.\n"
            'case "$2" in up | down | reapply) ;; *) exit 0 ;; esac\n'
            f'case "$1" in {" | ".join(shlex.quote(link.name) for link in managed)}) ;; *) exit 0 ;; esac\n'
            f'exec {shlex.join(restore)} "$1"\n'
        )
    return files
