"""Where packages come from. Our repositories are given to each command, and never added to the system's."""

from __future__ import annotations

import hashlib
import shutil
import urllib.request
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from http.client import HTTPException
from pathlib import Path

from ..outcome import Params
from ..rdma_launch.errors import LaunchError
from ..rdma_launch.host.system import STATE

BUNDLE = STATE / "bundle"
INSTALL_TIMEOUT_S = 2 * 3600
SOURCES_OPTION = {
    "type": "dict",
    "default": {},
    "options": {
        "proxy": {"no_log": True},
        "mirrors": {"type": "list", "elements": "dict", "default": []},
        "only_mirrors": {"type": "bool", "default": False},
        "bundle": {"type": "bool", "default": False},
        # Set while a bundle is made: download into it, and install nothing.
        "collect_into": {"type": "path"},
    },
}


@dataclass(frozen=True)
class Repository:
    url: str
    # A URL, a path on the node, or the key's own text. Without one, the system's trusted keys apply.
    key: str | None = None
    fingerprints: Sequence[str] = ()
    suite: str = "./"
    components: str = ""
    # Other URLs with the vendor's keys. With fingerprints, they are tried only until one can be downloaded.
    more_keys: Sequence[str] = ()


@dataclass(frozen=True)
class Request:
    """Each package's name, and its version or the start of it."""

    packages: Mapping[str, str | None]
    repositories: Sequence[Repository] = ()
    forbidden: Sequence[str] = ()
    # Name patterns, and the version at which to keep what they match.
    pins: Mapping[str, str] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    # A pattern for dnf's repository files that were made on this node, and so count on a closed site too.
    built_here: str | None = None
    # Whether a package comes from `repositories` even when another repository has a newer one of that name.
    repositories_first: bool = False
    # Name patterns, and the whole version that a new package must have, so as to match those that are installed.
    matching: Mapping[str, str] = field(default_factory=dict)
    # The packages that the install may remove. None means any but the kernel and Slurm.
    may_remove: Sequence[str] | None = None
    # Installed packages that it may not upgrade.
    keep: Sequence[str] = ()


@dataclass(frozen=True)
class Sources:
    proxy: str | None = None
    mirrors: Sequence[Repository] = ()
    only_mirrors: bool = False
    bundle: bool = False
    collect_into: Path | None = None

    @classmethod
    def of(cls, params: Params) -> Sources:
        given = params["sources"]
        mirrors = [Repository(**{k: v for k, v in mirror.items() if v is not None}) for mirror in given["mirrors"]]
        into = Path(given["collect_into"]) if given["collect_into"] else None
        return cls(given["proxy"], mirrors, given["only_mirrors"], given["bundle"] and not into, into)

    @property
    def env(self) -> dict[str, str]:
        """Not on a command line, since a proxy's URL may hold a password."""
        return dict.fromkeys(("http_proxy", "https_proxy"), self.proxy) if self.proxy else {}

    def download(self, url: str, target: Path) -> None:
        proxies = dict.fromkeys(("http", "https"), self.proxy) if self.proxy else None
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler(proxies))
            with opener.open(url, timeout=60) as response, open(target, "wb") as file:
                shutil.copyfileobj(response, file)
        except (OSError, HTTPException, ValueError) as error:
            fix = "On a closed site, set `rdma_proxy`, give a mirror's URL, or use a bundle."
            raise LaunchError.of(f"cannot download {url}: {error}", fix) from None


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def check_sha256(path: Path, wanted: str, variable: str) -> None:
    if (found := sha256_of(path)) != wanted.lower():
        raise LaunchError.of(
            f"{path.name} has the checksum {found}, not {wanted}, so nothing was installed",
            f"Fetch the file again, or correct `{variable}`.",
        )
