"""Stores the rails' settings with the host's network managers, so that those set them and do not undo them.

Storing changes nothing live. No manager is restarted, and one is reloaded only where that cannot touch another link.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path

from ..util.files import entries, read, read_count
from . import network_manager, networkd
from .links import LinkSettings
from .networkd import Files, SiteFiles
from .system import Change, attempt, load_state, make_folder, run, save_state

# It takes a path, its content or None, and its mode.
FileWriter = Callable[[str, "str | None", "str | None"], Iterable[Change]]
_STATE = "network-managers"
_RESTORE = ("env", "PYTHONPATH=/opt/rdma-launch/kit", "/usr/bin/python3", "-m", "rdma_launch.host.restore_links")
_WATCH = "rdma-launch-links"
_RELOAD = {networkd.UNIT: ("networkctl", "reload"), network_manager.UNIT: ("nmcli", "general", "reload", "conf")}


@dataclass
class Record:
    """Records who manages each link, and what we gave the managers."""

    files: list[str] = field(default_factory=list)
    networkd: dict[str, dict[str, str | None]] = field(default_factory=dict)
    # The links that NetworkManager keeps, each with the UUID of the site's profile if it has one.
    profiles: dict[str, str] = field(default_factory=dict)
    # The links that we took from a running NetworkManager.
    taken: list[str] = field(default_factory=list)

    @classmethod
    def load(cls) -> Record:
        """Read the record that the last run left on this node."""
        return cls(**load_state(_STATE))

    def save(self) -> None:
        """Store the fields that are not empty, so that an empty record leaves no file."""
        save_state(_STATE, {key: value for key, value in asdict(self).items() if value})


def awaits_profile(name: str) -> bool:
    """Say whether NetworkManager has yet to activate the site's profile. An address of ours would stop it."""
    uuid = Record.load().profiles.get(name)
    return bool(uuid and network_manager.will_activate(name, uuid))


class Managers:
    """Plans what the network managers need for these links. With no links, it takes everything of ours away."""

    def __init__(self, links: Sequence[LinkSettings], write: FileWriter) -> None:
        self._write = write
        self._earlier, self._record = Record.load(), Record()
        self._to_take: list[str] = []
        self._to_give_back: list[str] = []
        self._files = {**self._for_networkd(links), **self._for_network_manager(links)}
        self._record.files = list(self._files)
        # 0.1.0 wrote NetworkManager's file, and kept no record of it.
        self._obsolete = [it for it in {*self._earlier.files, network_manager.CONF} if it not in self._files]
        # Those that may hold, in memory, a setting that we have withdrawn.
        self._outdated = sorted({_unit_of(it) for it in {*self._files, *self._obsolete} if self._loses_a_line(it)})

    def changes_before_links(self) -> Iterator[Change]:
        """Yield the changes that store the settings, and that keep NetworkManager from flushing a new address."""
        # Until the end, the record also lists what is on its way out, for a run that is cut off.
        files, taken = {*self._earlier.files, *self._files}, {*self._record.taken, *self._to_give_back}
        meanwhile = Record(sorted(files), self._record.networkd, self._record.profiles, sorted(taken))
        if meanwhile != self._earlier:
            yield Change("the record of the rails' network managers", "out of date", "current", meanwhile.save)
        changes = list(self._file_changes())
        if any(_unit_of(it.what) == networkd.UNIT for it in changes) and _started_at(networkd.UNIT):
            watched = [name for name, files in self._record.networkd.items() if files["network"]]
            changes.insert(0, Change(f"{_WATCH}.path", "out of date", "current", partial(_watch, watched)))
        yield from changes
        for name in self._to_take:
            take = partial(network_manager.set_managed, name, False)
            yield Change(f"{name} in NetworkManager", "managed", "unmanaged", take, disruptive=True)

    def changes_after_links(self) -> Iterator[Change]:
        """Yield the changes that must wait until our addresses have gone."""
        for name in self._to_give_back:
            give = partial(network_manager.set_managed, name, True)
            yield Change(f"{name} in NetworkManager", "unmanaged", "managed", give, disruptive=True)
        self._record.files.sort()
        if self._to_give_back or {*self._earlier.files, *self._earlier.taken} - {*self._files, *self._record.taken}:
            yield Change("the record of the network managers' old settings", "there", "removed", self._record.save)

    def reload(self, drained: bool, management: Collection[str]) -> list[str]:
        """Make the managers forget what we have withdrawn. Return a note for each that the operator must reload."""
        notes = []
        rails = {name for it in (self._earlier, self._record) for name in (*it.networkd, *it.profiles)}
        for unit in self._outdated:
            if not (started_at := _started_at(unit)):
                continue
            if drained and rails.isdisjoint(management) and not self._site_has_edited(unit, started_at):
                run(*_RELOAD[unit])
            else:
                notes.append(
                    f"{unit} may still hold earlier settings of the rails. It was not reloaded, since that could"
                    f" disturb a job or another interface: run `{' '.join(_RELOAD[unit])}` when that suits, or reboot."
                )
        return notes

    def _for_networkd(self, links: Sequence[LinkSettings]) -> Files:
        files: Files = {}
        running = bool(links and _started_at(networkd.UNIT))
        for link in links:
            # A manager that is stopped, or a card that is dead, may come back.
            site = SiteFiles(**self._earlier.networkd.get(link.name, {}))
            if running and _index(link.name):
                found = networkd.site_files(link.name)
                # networkd has no file for a link that it has only just seen.
                site = found if found.network else SiteFiles(site.network, found.link)
            if wanted := networkd.wanted_files(link, site):
                self._record.networkd[link.name] = asdict(site)
                files.update(wanted)
        return files

    def _for_network_manager(self, links: Sequence[LinkSettings]) -> Files:
        earlier = self._earlier
        if not (links or earlier.taken) or not _started_at(network_manager.UNIT):
            ours = network_manager.unmanaged_by_us()
            profiles = {link.name: earlier.profiles[link.name] for link in links if link.name in earlier.profiles}
            unmanaged = [link.name for link in links if link.addressed and link.name in ours]
            self._record.taken = sorted(set(earlier.taken) & set(unmanaged))
        else:
            profiles, unmanaged = self._ask_network_manager(links)
        self._record.profiles = profiles
        return {**network_manager.wanted_files([it for it in links if it.name in profiles], unmanaged, _RESTORE)}

    def _ask_network_manager(self, links: Sequence[LinkSettings]) -> tuple[dict[str, str], list[str]]:
        """Sort the links into those that it keeps, with their profiles, and those that it must leave."""
        devices, automatic = network_manager.devices(), network_manager.automatic_profiles()
        dropped = {name for name, device in devices.items() if device.state == network_manager.UNMANAGED}
        profiles: dict[str, str] = {}
        unmanaged: list[str] = []
        # A VLAN comes before its parent, which a profile on the VLAN needs managed.
        for link in reversed(links):
            known = self._earlier.profiles.get(link.name, "")
            uuid = network_manager.site_profile(link.name, devices.get(link.name), automatic, known)
            if uuid or not link.addressed or link.vlan_name in profiles or _carries_others(link):
                profiles[link.name] = uuid or ""
            else:
                unmanaged.insert(0, link.name)
        self._to_take = [it for it in unmanaged if it in devices and it not in dropped and not devices[it].external]
        addressed = {link.name for link in links if link.addressed}
        self._to_give_back = [it for it in self._earlier.taken if it in dropped and it not in addressed]
        self._record.taken = sorted({*self._to_take, *(addressed & set(self._earlier.taken))})
        return profiles, unmanaged

    def _file_changes(self) -> Iterator[Change]:
        # An alias goes before the drop-in that narrows it.
        for path in sorted(self._obsolete):
            if os.path.islink(path):
                yield Change(path, "there", "removed", partial(os.unlink, path))
            else:
                yield from self._write(path, None, None)
            if _unit_of(path) == networkd.UNIT and path.endswith(".conf") and Path(path).parent.exists():
                yield Change(path, "in a folder", "without it", partial(_remove_if_empty, Path(path).parent))
        for path, content in self._files.items():
            if isinstance(content, str):
                yield from self._write(path, content, "0755" if content.startswith("#!") else "0644")
            elif not os.path.islink(path) or Path(os.readlink(path)) != content:
                yield Change(path, "missing", f"a link to {content}", partial(_make_link, Path(path), content))

    def _loses_a_line(self, path: str) -> bool:
        if os.path.islink(path) or path == network_manager.DISPATCHER_SCRIPT:
            return False
        return not set((read(Path(path)) or "").splitlines()) <= set(str(self._files.get(path, "")).splitlines())

    def _site_has_edited(self, unit: str, started_at: float) -> bool:
        """Say whether a reload would bring in more than our files. netplan's are new after each daemon-reload."""
        ours = {Path(it) for it in (*self._files, *self._obsolete)}
        folders = networkd.FOLDERS if unit == networkd.UNIT else network_manager.FOLDERS
        paths = [it for top in folders for entry in entries(top) for it in (entry, *entries(entry))]
        if unit == networkd.UNIT:
            in_use = {Path(it.network) for it in networkd.files_in_use().values() if it.network}
            if not all(it.exists() for it in in_use - ours):
                return True
        else:
            paths.append(network_manager.MAIN_CONF)
        theirs = set(paths) - ours - {it.parent for it in ours}
        return any(it.exists() and it.stat().st_ctime >= started_at for it in theirs)


def _unit_of(path: str) -> str:
    return networkd.UNIT if str(networkd.FOLDERS[0]) in path else network_manager.UNIT


def _started_at(unit: str) -> float | None:
    """Give the time at which this unit started, if it runs."""
    shown = attempt(["systemctl", "show", "--property=ActiveState,ExecMainStartTimestampMonotonic", unit]).stdout
    values = dict(line.split("=", 1) for line in shown.splitlines())
    if values.get("ActiveState") not in ("active", "reloading"):
        return None
    return time.time() - time.monotonic() + int(values["ExecMainStartTimestampMonotonic"]) / 1e6


def _index(name: str) -> int | None:
    return read_count(Path("/sys/class/net", name, "ifindex"))


def _carries_others(link: LinkSettings) -> bool:
    """Say whether a VLAN or a bond of the site's stands on this link, and would go down with it."""
    uppers = {it.name for it in Path("/sys/class/net", link.name).glob("upper_*")}
    return bool(uppers - {f"upper_{link.vlan_name}"})


def _watch(names: Sequence[str]) -> None:
    """Until the next boot, set these links again whenever networkd has configured one.

    `networkctl reconfigure` goes by the files that networkd last read, and a reload would touch other links too.
    """
    attempt(["systemctl", "stop", f"{_WATCH}.path", f"{_WATCH}.service"])
    paths = [f"--path-property=PathChanged=/run/systemd/netif/links/{it}" for it in map(_index, names) if it]
    if paths:
        # The limit ends a tug of war, as with a DHCP server that gives another MTU.
        limit = ("--property=StartLimitIntervalSec=600", "--property=StartLimitBurst=30")
        unit = (f"--unit={_WATCH}", "--description=Set the rails' links after networkd", "--collect", *limit)
        run("systemd-run", *unit, *paths, "--path-property=CollectMode=inactive-or-failed", "--", *_RESTORE)


def _make_link(path: Path, target: Path) -> None:
    make_folder(path.parent)
    if path.is_symlink():
        path.unlink()
    path.symlink_to(target)


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
