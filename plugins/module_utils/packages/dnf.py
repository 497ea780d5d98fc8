"""RHEL and its rebuilds."""

from __future__ import annotations

import hashlib
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ..rdma_launch.errors import LaunchError
from ..rdma_launch.files import read
from ..rdma_launch.host.system import attempt, run
from .signing_keys import write_key
from .sources import BUNDLE, INSTALL_TIMEOUT_S, Request, Sources

_LOCKS = Path("/etc/dnf/plugins/versionlock.list")
_REPOSITORIES = Path("/etc/yum.repos.d")
# rpm's digests, by their length in hex.
_DIGESTS = {32: "md5", 40: "sha1", 64: "sha256", 96: "sha384", 128: "sha512"}
_NO_SOURCE = (
    "Check the repository's URL and key; Slurm and DKMS need EPEL. "
    "On a closed site, set `rdma_proxy`, `rdma_mirrors` or `bundle_file`."
)


class Dnf:
    def __init__(self, sources: Sources) -> None:
        self.sources = sources

    def installed(self) -> dict[str, str]:
        rows = [
            line.split() for line in run("rpm", "-qa", "--qf", "%{NAME} %{VERSION}-%{RELEASE} %{ARCH}\n").splitlines()
        ]
        # Packages of one kernel are asked for by their whole name.
        return {key: version for name, version, arch in rows for key in (name, f"{name}-{version}.{arch}")}

    def download(self, request: Request) -> None:
        """Proves that the signatures hold and that everything can be had."""
        self._dnf(request, "install", "--allowerasing", "--setopt=tsflags=test", "--setopt=keepcache=1")

    def install(self, request: Request) -> None:
        self._dnf(request, "install", *(["--allowerasing"] if any(request.packages.values()) else []))

    def collect(self, request: Request, folder: Path) -> None:
        self.download(request)
        self._dnf(request, "download", "--resolve", "--alldeps", f"--destdir={folder}")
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
        present = sorted(set(names) & set(self.installed()))
        going = set(present) - self.held()
        # Unlike dnf, rpm never takes anything else along.
        while going and (trial := attempt(["rpm", "--erase", "--test", "--allmatches", "--", *going])).code:
            needs = re.findall(r"^\s*(.+) is needed by ", trial.stderr, re.MULTILINE)
            words = {word for need in needs for word in re.findall(r"[^\s()]+(?:\([^\s()]*\))*", need)}
            needed = going & set(attempt(["rpm", "-q", "--whatprovides", "--qf", "%{NAME}\n", *words]).stdout.split())
            if not needed:
                raise LaunchError.of(f"cannot remove {', '.join(sorted(going))}:\n{trial.ending}")
            going -= needed
        if going:
            settings = run("rpm", "--query", "--configfiles", "--", *going).splitlines() if purge else []
            # rpm saves an edited file under this name. One that is there already is not of our making.
            saved = [Path(f"{it}.rpmsave") for it in settings if it[:1] == "/" and not Path(f"{it}.rpmsave").exists()]
            run("rpm", "--erase", "--allmatches", "--", *sorted(going), timeout_s=INSTALL_TIMEOUT_S)
            for path in saved:
                path.unlink(missing_ok=True)
        return [name for name in present if name not in going]

    def held(self) -> set[str]:
        return set(re.findall(r"^([\w.+-]+)-[0-9]+:", read(_LOCKS) or "", re.MULTILINE))

    def hold(self, names: Sequence[str]) -> None:
        run("dnf", "--disablerepo=*", "versionlock", "add", *names)

    def release(self, names: Sequence[str]) -> None:
        run("dnf", "--disablerepo=*", "versionlock", "delete", *names)

    def _dnf(self, request: Request, *words: str) -> None:
        wanted = [f"{name}-{version}*" if version else name for name, version in request.packages.items()]
        hidden = [it for patterns, version in request.pins.items() for it in self._off_pin(request, patterns, version)]
        self._run(request, [*words, *wanted], f"dnf {words[0]} {' '.join(wanted)}", hidden)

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
                    sections.append(
                        f"[rdma-launch-{number}]\nbaseurl={repository.url}\ngpgcheck=1\n{signed_by}{common}"
                    )
            Path(temporary, "rdma-launch.repo").write_text("\n".join(sections))
            closed = self.sources.bundle or self.sources.only_mirrors
            for path in _REPOSITORIES.glob(request.built_here) if closed and request.built_here else ():
                Path(temporary, path.name).symlink_to(path)
            folders = temporary if closed else f"{_REPOSITORIES},{temporary}"
            # EPEL's packages need some of CRB's.
            options = [f"--setopt=reposdir={folders}", "--setopt=install_weak_deps=0", "--setopt=crb.enabled=1"]
            options += ["--disableplugin=versionlock"] if request.pins else []
            options += [f"--exclude={name}" for name in request.forbidden]
            env = {**self.sources.env, **request.env}
            command = ["dnf", "--assumeyes", *options, *words]
            return run(*command, env=env, timeout_s=INSTALL_TIMEOUT_S, fix=_NO_SOURCE, shown_as=shown_as)
