"""Debian and Ubuntu."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..rdma_launch.files import entries, read
from ..rdma_launch.host.system import attempt, replace_file, run
from .signing_keys import write_key
from .sources import BUNDLE, INSTALL_TIMEOUT_S, Request, Sources

_QUIET = {"DEBIAN_FRONTEND": "noninteractive", "NEEDRESTART_SUSPEND": "1", "RDMA_LAUNCH_INSTALLING": "1"}
_OPTIONS = ["DPkg::Lock::Timeout=600", "APT::Get::List-Cleanup=false", "APT::Install-Recommends=false"]
_OPTIONS += ["Dpkg::Options::=--force-confold", "Dpkg::Options::=--force-confdef", "Acquire::Retries=3"]
_UPDATED = Path("/run/rdma-launch-apt-updated")
_FRESH_S = 600
_UCF = Path("/var/lib/ucf")
# apt then knows only what is installed, so it can neither fetch nor replace anything.
_OFFLINE = ["Dir::Etc::sourcelist=/dev/null", "Dir::Etc::sourceparts=/dev/null", "Dir::Cache::pkgcache="]
_OFFLINE += ["Dir::Cache::srcpkgcache=", "APT::Get::AutomaticRemove=false"]
_POLICY_FILE = Path("/usr/sbin/policy-rc.d")
# It binds our own installs only, so it does no harm if a run that is cut off leaves it.
_START_NOTHING = b'#!/bin/sh\n[ -z "$RDMA_LAUNCH_INSTALLING" ] || exit 101\n'
_NO_SOURCE = "Check the repository's URL and key. On a closed site, set `rdma_proxy`, `rdma_mirrors` or `bundle_file`."


class Apt:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    def installed(self) -> dict[str, str]:
        rows = (
            line.split()
            for line in run("dpkg-query", "-W", "-f=${db:Status-Status} ${Package} ${Version}\n").splitlines()
        )
        return {row[1]: row[2].rpartition(":")[2] for row in rows if row[0] == "installed"}

    def download(self, request: Request) -> None:
        """Proves that the signatures hold and that everything can be had."""
        with self._prepared(request) as options:
            self._install(request, options, "--download-only")

    def install(self, request: Request) -> None:
        with self._prepared(request) as options, _no_daemon_starts():
            # Mends what a run that was cut off left half done.
            attempt(["dpkg", "--configure", "--pending"], INSTALL_TIMEOUT_S, {**_QUIET, **request.env})
            self._install(request, options, "--fix-broken")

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
        present = sorted(set(names) & set(self.installed()))
        free = set(present) - self.held()
        command = ["apt-get", "--yes", "--quiet", *(f"-o{option}" for option in [*_OPTIONS, *_OFFLINE])]

        def removable(chosen: set[str]) -> set[str]:
            trial = attempt([*command, "--simulate", "remove", "--", *sorted(chosen)])
            removed = set(re.findall(r"^(?:Remv|Purg) ([^\s:]+)", trial.stdout, re.MULTILINE))
            return removed if not trial.code and removed <= free else set()

        going = removable(free) if free else set()
        for name in sorted(free):
            if name not in going:
                going = removable({*going, name}) or going
        if going:
            run(*command, "purge" if purge else "remove", "--", *sorted(going), env=_QUIET, timeout_s=INSTALL_TIMEOUT_S)
        return [name for name in present if name not in going]

    def held(self) -> set[str]:
        return set(run("apt-mark", "showhold").split())

    def hold(self, names: Sequence[str]) -> None:
        run("apt-mark", "hold", *names)

    def release(self, names: Sequence[str]) -> None:
        run("apt-mark", "unhold", *names)

    def _install(self, request: Request, options: list[str], *flags: str) -> None:
        wanted = [f"{name}={version}*" if version else name for name, version in request.packages.items()]
        flags += ("--allow-downgrades",) if any(request.packages.values()) else ()
        flags += ("--ignore-hold", "--allow-change-held-packages") if request.pins else ()
        env = {**_QUIET, **self.sources.env, **request.env}
        command = ["apt-get", "--yes", "--quiet", *options, *flags, "install", "--", *wanted]
        run(
            *command,
            env=env,
            timeout_s=INSTALL_TIMEOUT_S,
            fix=_NO_SOURCE,
            shown_as=f"apt-get install {' '.join(wanted)}",
        )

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
            self._write_preferences(request, folder / "preferences")
            if ours := self._source_lines(request, folder):
                replace_file(folder / "sources/rdma-launch.list", "".join(ours).encode(), 0o600)
                update = ["apt-get", "--quiet", *alone, "-oAPT::Update::Error-Mode=any", "update"]
                run(*update, env=self.sources.env, timeout_s=900, fix=_NO_SOURCE, shown_as="apt-get update")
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

    def _write_preferences(self, request: Request, folder: Path) -> None:
        rules = [(name, "version *", -1) for name in request.forbidden]
        rules += [(pattern, f"version {version}*", 1001) for pattern, version in request.pins.items()]
        # The first rule that matches a package counts.
        (folder / "00-rdma-launch").write_text(
            "".join(f"Package: {n}\nPin: {p}\nPin-Priority: {w}\n\n" for n, p, w in rules)
        )
        for path in entries(Path("/etc/apt/preferences.d")):
            (folder / path.name).symlink_to(path)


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
