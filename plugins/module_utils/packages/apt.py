"""Debian and Ubuntu."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ..rdma_launch.host.system import attempt, replace_file, run
from ..rdma_launch.util.files import entries, read
from .signing_keys import write_key
from .sources import BUNDLE, INSTALL_TIMEOUT_S, Request, Sources
from .transaction import Transaction, failure, harmless

_QUIET = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1", "RDMA_LAUNCH_INSTALLING": "1"}
_OPTIONS = ["DPkg::Lock::Timeout=600", "APT::Get::List-Cleanup=false", "APT::Install-Recommends=false"]
_OPTIONS += ["Dpkg::Options::=--force-confold", "Dpkg::Options::=--force-confdef", "Acquire::Retries=3"]
_OPTIONS += ["Dpkg::Use-Pty=false"]
_UPDATED = Path("/run/rdma-launch-apt-updated")
_FRESH_S = 600
_UCF = Path("/var/lib/ucf")
# apt then knows only what is installed, so it can neither fetch nor replace anything.
_OFFLINE = ["Dir::Etc::sourcelist=/dev/null", "Dir::Etc::sourceparts=/dev/null", "Dir::Cache::pkgcache="]
_OFFLINE += ["Dir::Cache::srcpkgcache=", "APT::Get::AutomaticRemove=false"]
_POLICY_FILE = Path("/usr/sbin/policy-rc.d")
# It binds our own installs only, so it does no harm if a run that is cut off leaves it.
_START_NOTHING = b'#!/bin/sh\n[ -z "$RDMA_LAUNCH_INSTALLING" ] || exit 101\n'
_APT_GET = ["apt-get", "--yes", "--quiet"]


class Apt:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    def installed(self) -> dict[str, str]:
        return {name: version.rpartition(":")[2] for state, name, version in _records() if state == "installed"}

    def download(self, request: Request, without: Sequence[str] = ()) -> None:
        """Proves that the signatures hold, and that everything can be had and does no harm once `without` is gone."""
        installed = {name: version for name, version in self.installed().items() if name not in without}
        with self._prepared(request) as options, _status_without(without) as status:
            options = [*options, *status]
            self._install(self._harmless(request, options, installed), options, "--download-only")

    def install(self, request: Request) -> None:
        with self._prepared(request) as options, _no_daemon_starts():
            # These two mend what a run that was cut off left half done. The check also waits for any other apt.
            _configure_pending(request.env)
            if attempt([*_APT_GET, *options, "check"], 900).code:
                repair, mending = replace(request, packages={}, may_remove=request.may_remove or ()), [*options, "-f"]
                self._install(self._harmless(repair, mending, self.installed()), mending)
            self._install(self._harmless(request, options, self.installed()), options)

    def collect(self, request: Request, folder: Path) -> None:
        """For a host that has nothing, and for one like this, whose own packages may need an upgrade."""
        (folder / "partial").mkdir(parents=True, exist_ok=True)
        with self._prepared(request) as options:
            options = [*options, f"-oDir::Cache::archives={folder}", "-oAPT::Sandbox::User=root"]
            self._install(request, options, "--download-only")
            self._install(request, [*options, "-oDir::State::status=/dev/null"], "--download-only")

    def index(self, folder: Path) -> None:
        self.install(Request({"apt-utils": None}))
        (folder / "Packages").write_text(
            run("apt-ftparchive", "packages", ".", cwd=folder, timeout_s=INSTALL_TIMEOUT_S)
        )

    def as_shipped(self, path: Path) -> bool:
        """Whether an installed package owns the file, and it is byte for byte as that package shipped it."""
        if path.is_symlink() or not path.is_file():
            return False
        digest = hashlib.md5(path.read_bytes(), usedforsecurity=False).hexdigest()
        # Since /usr was merged, dpkg may know a file by either of two names.
        names = {str(path), str(path.resolve())}
        names |= {it for name in names for it in (f"/usr{name}", name.removeprefix("/usr")) if _same_file(it, path)}
        return any(digest in self._shipped_digests(name) for name in names)

    def _shipped_digests(self, name: str) -> Iterator[str]:
        installed, literal = self.installed(), re.escape(name)
        search = attempt(["dpkg-query", "--search", re.sub(r"([][*?\\])", r"\\\1", name)]).stdout
        for owners in re.findall(rf"^(\S+(?:, \S+)*): {literal}$", search, re.MULTILINE):
            for owner in (it for it in owners.split(", ") if it.partition(":")[0] in installed):
                conffiles = run("dpkg-query", "--show", "--showformat=${Conffiles}", owner)
                yield from re.findall(rf"^ {literal} (\w+)", conffiles, re.MULTILINE)
                sums = attempt(["dpkg-query", "--control-show", owner, "md5sums"]).stdout
                yield from re.findall(rf"^(\w+)  {re.escape(name[1:])}$", sums, re.MULTILINE)
        # Some packages hand their settings to ucf, which keeps the same record: chrony.conf and exports are two.
        registered = re.findall(rf"^(\S+)\s+{literal}$", read(_UCF / "registry") or "", re.MULTILINE)
        if any(owner in installed for owner in registered):
            yield from re.findall(rf"^(\w+)\s+{literal}$", read(_UCF / "hashfile") or "", re.MULTILINE)

    def remove(self, names: Sequence[str], purge: bool) -> list[str]:
        """Removes the named packages that no other needs, and returns those that stay. A held one stays too."""
        # apt refuses to work after a dpkg that was cut off.
        if attempt(["dpkg", "--audit"]).stdout:
            with _no_daemon_starts():
                _configure_pending({})
        present, going = sorted(set(names) & set(self.installed())), self.removable(names)
        if going:
            run(*_offline("purge" if purge else "remove", going), env=_QUIET, timeout_s=INSTALL_TIMEOUT_S)
        return [name for name in present if name not in going]

    def removable(self, names: Sequence[str]) -> list[str]:
        """The packages that `remove` would remove."""
        installed = set(self.installed())
        # Also those that a cut-off run left half installed or half removed.
        present = {name for state, name, _ in _records() if state not in ("not-installed", "config-files")}
        free = (set(names) & present) - self.held()

        def alone(chosen: set[str]) -> set[str]:
            trial = attempt(_offline("remove", sorted(chosen), "--simulate"))
            removed = Transaction.of_apt(trial.stdout).removes
            return free & removed if not trial.code and removed & installed <= free else set()

        going = alone(free) if free else set()
        for name in sorted(free):
            if name not in going:
                going = alone({*going, name}) or going
        return sorted(going)

    def dependents(self, names: Sequence[str]) -> list[str]:
        """The other packages that would go, if these did."""
        command = _offline("remove", names, "--simulate", "--allow-change-held-packages")
        return sorted(Transaction.of_apt(run(*command)).removes - set(names)) if names else []

    def held(self) -> set[str]:
        return set(run("apt-mark", "showhold").split())

    def hold(self, names: Sequence[str]) -> None:
        run("apt-mark", "hold", *names)

    def release(self, names: Sequence[str]) -> None:
        run("apt-mark", "unhold", *names)

    def _harmless(self, request: Request, options: list[str], installed: Mapping[str, str]) -> Request:
        return harmless(request, installed, lambda it: Transaction.of_apt(self._install(it, options, "--simulate")))

    def _install(self, request: Request, options: list[str], *flags: str) -> str:
        wanted = [f"{name}={version}*" if version else name for name, version in request.packages.items()]
        flags += ("--allow-downgrades",) if any(request.packages.values()) or request.repositories_first else ()
        flags += ("--ignore-hold", "--allow-change-held-packages") if request.pins else ()
        rules = [_pin(name, "*", -1) for name in request.forbidden]
        rules += [_pin(pattern, f"{version}*", 1001) for pattern, version in request.pins.items()]
        rules += [_pin(pattern, version, 1001) for pattern, version in request.matching.items()]
        # apt reads this file before the others, and the first rule that matches a package counts.
        with tempfile.NamedTemporaryFile("w") as preferences:
            preferences.write("".join(rules))
            preferences.flush()
            command = [*_APT_GET, *options, f"-oDir::Etc::preferences={preferences.name}", *flags]
            env = {**_QUIET, **self.sources.env, **request.env}
            result = attempt([*command, "install", "--", *wanted], INSTALL_TIMEOUT_S, env)
        if result.code:
            raise failure(f"apt-get install {' '.join(wanted) or '--fix-broken'}", result)
        return result.stdout

    @contextlib.contextmanager
    def _prepared(self, request: Request) -> Iterator[list[str]]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            folder.chmod(0o755)
            for name in ("sources", "preferences"):
                (folder / name).mkdir()
            options = [
                *_OPTIONS,
                f"Dir::Etc::sourceparts={folder}/sources",
                f"Dir::Etc::preferencesparts={folder}/preferences",
            ]
            options = [f"-o{option}" for option in options]
            alone = [*options, "-oDir::Etc::sourcelist=/dev/null"]
            for path in entries(Path("/etc/apt/preferences.d")):
                (folder / "preferences" / path.name).symlink_to(path)
            if os.path.exists("/etc/apt/preferences"):
                (folder / "preferences/00-1-site").symlink_to("/etc/apt/preferences")
            if ours := self._source_lines(request, folder):
                replace_file(folder / "sources/rdma-launch.list", "".join(ours).encode(), 0o600)
                update = ["apt-get", "--quiet", *alone, "-oAPT::Update::Error-Mode=any", "update"]
                if (result := attempt(update, 900, self.sources.env)).code:
                    raise failure("apt-get update", result)
                if request.repositories_first and not self.sources.bundle:
                    _pin_versions_of(ours[len(self.sources.mirrors) :], folder)
            if self.sources.bundle or self.sources.only_mirrors:
                yield alone
                return
            urls = [repository.url.rstrip("/") for repository in [*self.sources.mirrors, *request.repositories]]
            for path in entries(Path("/etc/apt/sources.list.d")):
                # apt refuses one repository under two keys.
                if not any(url in (read(path) or "") for url in urls):
                    (folder / "sources" / path.name).symlink_to(path)
            if not _UPDATED.exists() or time.time() - _UPDATED.stat().st_mtime > _FRESH_S:
                # A broken source of the site's matters only if we need it, and then the install says so.
                update = ["apt-get", "--quiet", *options, "-oAPT::Update::Error-Mode=any", "update"]
                if not attempt(update, 900, self.sources.env).code:
                    _UPDATED.touch()
            yield options

    def _source_lines(self, request: Request, folder: Path) -> list[str]:
        if self.sources.bundle:
            # Signatures were verified when it was made, and its checksum when it arrived.
            return [f"deb [trusted=yes] file:{BUNDLE}/packages ./\n"]
        lines = []
        for number, repository in enumerate([*self.sources.mirrors, *request.repositories]):
            signed_by = ""
            if repository.key:
                write_key(repository, self.sources, folder / f"{number}.asc")
                signed_by = f"[signed-by={folder}/{number}.asc] "
            lines.append(f"deb {signed_by}{repository.url} {repository.suite} {repository.components}\n")
        return lines


def _records() -> list[list[str]]:
    """Each package's state, name and version."""
    listing = run("dpkg-query", "-W", "-f=${db:Status-Status} ${Package} ${Version}\n")
    return [line.split(" ") for line in listing.splitlines()]


def _pin(pattern: str, version: str, priority: int) -> str:
    return f"Package: {pattern}\nPin: version {version}\nPin-Priority: {priority}\n\n"


def _pin_versions_of(source_lines: list[str], folder: Path) -> None:
    """By name and version, since a site's mirrors of two repositories have one origin."""
    replace_file(folder / "first.list", "".join(source_lines).encode(), 0o600)
    options = [*_OFFLINE, f"Dir::Etc::sourcelist={folder}/first.list", "Dir::State::status=/dev/null"]
    options += ["Dir::Etc::preferences=/dev/null", "Dir::Etc::preferencesparts=/dev/null"]
    offered = run("apt-cache", *(f"-o{option}" for option in options), "dumpavail")
    records = (dict(re.findall(r"^(Package|Version): (\S+)", it, re.MULTILINE)) for it in offered.split("\n\n"))
    # DKMS also builds the site's other modules, so the site's own rules choose it.
    rules = [_pin(it["Package"], it["Version"], 1001) for it in records if it and it["Package"] != "dkms"]
    (folder / "preferences/00-0-rdma-launch").write_text("".join(rules))


def _offline(action: str, names: Sequence[str], *flags: str) -> list[str]:
    return [*_APT_GET, *(f"-o{option}" for option in [*_OPTIONS, *_OFFLINE]), *flags, action, "--", *names]


def _configure_pending(env: Mapping[str, str]) -> None:
    command = ["dpkg", "--force-confold", "--force-confdef", "--configure", "--pending"]
    attempt(command, INSTALL_TIMEOUT_S, {**_QUIET, **env})


@contextlib.contextmanager
def _status_without(names: Sequence[str]) -> Iterator[list[str]]:
    """Options with which apt takes those packages for gone."""
    if not names:
        yield []
        return
    with tempfile.TemporaryDirectory() as folder:
        records = run("dpkg-query", "--status").split("\n\n")
        kept = [it for it in records if it.partition("\n")[0].removeprefix("Package: ") not in names]
        Path(folder, "status").write_text("\n\n".join(kept) + "\n", encoding="utf-8")
        yield [f"-oDir::State::status={folder}/status", "-oDir::Cache::pkgcache="]


def _same_file(name: str, path: Path) -> bool:
    return name.startswith("/") and os.path.exists(name) and path.samefile(name)


@contextlib.contextmanager
def _no_daemon_starts() -> Iterator[None]:
    """Debian starts a daemon as it is installed, before it has its settings."""
    if not os.path.lexists(_POLICY_FILE):
        replace_file(_POLICY_FILE, _START_NOTHING, 0o755)
    try:
        yield
    finally:
        if _POLICY_FILE.is_file() and _POLICY_FILE.read_bytes() == _START_NOTHING:
            _POLICY_FILE.unlink()
