"""RHEL and its rebuilds."""

from __future__ import annotations

import contextlib
import hashlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from ..rdma_launch.errors import LaunchError
from ..rdma_launch.host.system import attempt, run
from ..rdma_launch.util.files import read
from .signing_keys import write_key
from .sources import BUNDLE, INSTALL_TIMEOUT_S, Request, Sources
from .transaction import Transaction, failure, harmless

_LOCKS = Path("/etc/dnf/plugins/versionlock.list")
_REPOSITORIES = Path("/etc/yum.repos.d")
_DRY_RUN = "--assumeno"
# rpm's digests, by their length in hex.
_DIGESTS = {32: "md5", 40: "sha1", 64: "sha256", 96: "sha384", 128: "sha512"}


class Dnf:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    def installed(self) -> dict[str, str]:
        rows = [
            line.split() for line in run("rpm", "-qa", "--qf", "%{NAME} %{VERSION}-%{RELEASE} %{ARCH}\n").splitlines()
        ]
        # Packages of one kernel are asked for by their whole name.
        return {key: version for name, version, arch in rows for key in (name, f"{name}-{version}.{arch}")}

    def download(self, request: Request, without: Sequence[str] = ()) -> None:
        """Proves that the signatures hold, and that everything can be had and does no harm once `without` is gone."""
        installed = {name: version for name, version in self.installed().items() if name not in without}
        with _database_without(without) as env:
            request = replace(request, env={**request.env, **env})
            self._install(request, installed, "--setopt=tsflags=test", "--setopt=keepcache=1")

    def install(self, request: Request) -> None:
        self._install(request, self.installed())

    def collect(self, request: Request, folder: Path) -> None:
        hidden = self._hidden(request)
        # The trial imports the keys.
        self._dnf(request, hidden, "install", "--allowerasing", "--setopt=tsflags=test", "--setopt=keepcache=1")
        self._dnf(request, hidden, "download", "--resolve", "--alldeps", f"--destdir={folder}")
        # A download checks no signature, and the nodes will trust the bundle.
        checked = attempt(["rpm", "--checksig", *map(str, folder.glob("*.rpm"))], INSTALL_TIMEOUT_S).stdout
        if unsigned := [line for line in checked.splitlines() if not line.endswith("signatures OK")]:
            raise LaunchError.of(f"a package has no good signature: {unsigned[0]}", "Import its key: rpm --import KEY.")

    def index(self, folder: Path) -> None:
        self.install(Request({"createrepo_c": None}))
        run("createrepo_c", str(folder), timeout_s=INSTALL_TIMEOUT_S)

    def as_shipped(self, path: Path) -> bool:
        """Whether an installed package owns the file, and it is byte for byte as that package shipped it."""
        if path.is_symlink() or not path.is_file():
            return False
        listing = attempt(["rpm", "--query", "--file", "--qf", "[%{FILEDIGESTS} %{FILENAMES}\n]", "--", str(path)])
        return any(
            hashlib.new(_DIGESTS[len(digest)], path.read_bytes(), usedforsecurity=False).hexdigest() == digest
            for digest, name in re.findall(r"^([0-9a-f]+) (/.*)$", listing.stdout, re.MULTILINE)
            if len(digest) in _DIGESTS and Path(name).resolve() == path.resolve()
        )

    def remove(self, names: Sequence[str], purge: bool) -> list[str]:
        """Removes the named packages that no other needs, and returns those that stay. A held one stays too."""
        present, going = sorted(set(names) & set(self.installed())), self.removable(names)
        if going:
            settings = run("rpm", "--query", "--configfiles", "--", *going).splitlines() if purge else []
            # rpm saves an edited file under this name. One that is there already is not of our making.
            saved = [Path(f"{it}.rpmsave") for it in settings if it[:1] == "/" and not Path(f"{it}.rpmsave").exists()]
            run("rpm", "--erase", "--allmatches", "--", *going, timeout_s=INSTALL_TIMEOUT_S)
            for path in saved:
                path.unlink(missing_ok=True)
        return [name for name in present if name not in going]

    def removable(self, names: Sequence[str]) -> list[str]:
        """The packages that `remove` would remove."""
        going = (set(names) & set(self.installed())) - self.held()
        # Unlike dnf, rpm never takes anything else along.
        while going and (trial := attempt(["rpm", "--erase", "--test", "--allmatches", "--", *going])).code:
            needs = re.findall(r"^\s*(.+) is needed by ", trial.stderr, re.MULTILINE)
            words = {word for need in needs for word in re.findall(r"[^\s()]+(?:\([^\s()]*\))*", need)}
            if not (needed := going & _query("--whatprovides", sorted(words))):
                raise LaunchError.of(f"cannot remove {', '.join(sorted(going))}:\n{trial.ending}")
            going -= needed
        return sorted(going)

    def dependents(self, names: Sequence[str]) -> list[str]:
        """The other packages that ask for one of these by its name."""
        return sorted(_query("--whatrequires", names) - set(names))

    def held(self) -> set[str]:
        return set(re.findall(r"^([\w.+-]+)-[0-9]+:", read(_LOCKS) or "", re.MULTILINE))

    def hold(self, names: Sequence[str]) -> None:
        run("dnf", "--disablerepo=*", "versionlock", "add", *names)

    def release(self, names: Sequence[str]) -> None:
        run("dnf", "--disablerepo=*", "versionlock", "delete", *names)

    def _install(self, request: Request, installed: Mapping[str, str], *options: str) -> None:
        words, hidden = ["install", *options], self._hidden(request)
        words += ["--allowerasing"] if any(request.packages.values()) else []
        chosen = harmless(request, installed, lambda it: Transaction.of_dnf(self._dnf(it, hidden, *words, _DRY_RUN)))
        self._dnf(chosen, hidden, *words)

    def _dnf(self, request: Request, hidden: Sequence[str], *words: str) -> str:
        def spelt(name: str, version: str | None) -> str:
            matching = [f"{name}-{it}" for pattern, it in request.matching.items() if fnmatch(name, pattern)]
            return f"{name}-{version}*" if version else [*matching, name][0]

        wanted = [spelt(name, version) for name, version in request.packages.items()]
        return self._run(request, [*words, *wanted], f"dnf {words[0]} {' '.join(wanted)}", hidden)

    def _hidden(self, request: Request) -> list[str]:
        return [it for patterns, version in request.pins.items() for it in self._off_pin(request, patterns, version)]

    def _off_pin(self, request: Request, patterns: str, version: str) -> list[str]:
        """dnf has no pins, and meets `at least` with the newest. So what exists at the version is hidden at others."""
        query = ["repoquery", "--quiet", "--available", "--queryformat=%{name} %{version}", *patterns.split()]
        offered = set(re.findall(r"^(\S+) (\S+)$", self._run(request, query, "dnf repoquery"), re.MULTILINE))
        return sorted(f"{name}-{it}-*" for name, it in offered if it != version and (name, version) in offered)

    def _run(self, request: Request, words: Sequence[str], shown_as: str, hidden: Sequence[str] = ()) -> str:
        # Hot fixes, so that no module stream hides the version that is asked for.
        common = "name=rdma-launch\nenabled=1\nmodule_hotfixes=1\nskip_if_unavailable=0\nmetadata_expire=0\n"
        common += f"excludepkgs={','.join(hidden)}\n" if hidden else ""
        with tempfile.TemporaryDirectory() as temporary:
            sections = [f"[rdma-launch-bundle]\nbaseurl=file://{BUNDLE}/packages\ngpgcheck=0\n{common}"]
            if not self.sources.bundle:
                sections = []
                for number, repository in enumerate([*self.sources.mirrors, *request.repositories]):
                    key = Path(temporary, f"{number}.asc")
                    if repository.key:
                        write_key(repository, self.sources, key)
                    signed_by = f"gpgkey=file://{key}\n" if repository.key else ""
                    first = "priority=1\n" if request.repositories_first and repository in request.repositories else ""
                    sections.append(
                        f"[rdma-launch-{number}]\nbaseurl={repository.url}\ngpgcheck=1\n{signed_by}{first}{common}"
                    )
            Path(temporary, "rdma-launch.repo").write_text("\n".join(sections))
            closed = self.sources.bundle or self.sources.only_mirrors
            for path in _REPOSITORIES.glob(request.built_here) if closed and request.built_here else ():
                Path(temporary, path.name).symlink_to(path)
            folders = temporary if closed else f"{_REPOSITORIES},{temporary}"
            # EPEL's packages need some of CRB's.
            options = [f"--setopt=reposdir={folders}", "--setopt=install_weak_deps=0", "--setopt=crb.enabled=1"]
            # Or the headers of one more kernel could push an old kernel's out.
            options += ["--setopt=installonly_limit=0"]
            # What was rebuilt here from a repository must not lose to it.
            options += [f"--setopt={request.built_here}.priority=1"] if request.built_here else []
            options += ["--disableplugin=versionlock"] if request.pins else []
            options += [f"--exclude={name}" for name in request.forbidden]
            # Given both, dnf accepts a repository's key and declines the transaction.
            command = ["dnf", "--assumeyes", *options, *words]
            result = attempt(command, INSTALL_TIMEOUT_S, {**self.sources.env, **request.env})
        # A dry run that found a solution ends as if the user had said no.
        if result.code and not (_DRY_RUN in words and "Transaction Summary" in result.stdout):
            raise failure(shown_as, result)
        return result.stdout


def _query(option: str, words: Sequence[str]) -> set[str]:
    # rpm's remark on a word with no answer has spaces in it.
    answer = attempt(["rpm", "--query", option, "--qf", "%{NAME}\n", "--", *words]).stdout if words else ""
    return set(re.findall(r"^\S+$", answer, re.MULTILINE))


@contextlib.contextmanager
def _database_without(names: Sequence[str]) -> Iterator[dict[str, str]]:
    """An environment in which rpm and dnf use a copy of the database, from which those packages are gone."""
    if not names:
        yield {}
        return
    with tempfile.TemporaryDirectory(dir="/var/tmp") as home:
        shutil.copytree(run("rpm", "--eval", "%{_dbpath}").strip(), f"{home}/database")
        Path(home, ".rpmmacros").write_text(f"%_dbpath {home}/database\n")
        erase = ["--erase", "--justdb", "--noscripts", "--notriggers", "--nodeps", "--allmatches"]
        run("rpm", f"--dbpath={home}/database", *erase, "--", *names)
        yield {"HOME": home}
