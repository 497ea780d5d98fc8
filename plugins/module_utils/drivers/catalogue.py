"""What NVIDIA publishes, for which system, and under which names. Nothing here reads a node."""

from __future__ import annotations

from collections.abc import Sequence

from ..operating_system import STOCK_KERNELS, System, numbers
from ..packages.sources import Repository

NAMES = {"mlnx_ofed": "MLNX_OFED", "doca": "DOCA-OFED"}
OLDEST_OFED = (5, 8)
NEWEST_OFED = (24, 10)
OLDEST_OPEN_GPU_DRIVER = 560
FIRMWARE_UPDATER = "mlnx-fw-updater"

_FIRST_DOCA_WITH_DKMS_ONLY = (3, 2)
_NETWORK_REPOSITORIES = "https://linux.mellanox.com/public/repo"
_OFED_KEY = "https://www.mellanox.com/downloads/ofed/RPM-GPG-KEY-Mellanox"
# RHEL 9 refuses the SHA-1 signatures in that one.
_OFED_RPM_KEY = f"{_OFED_KEY}-SHA256"
_DOCA_APT_KEY = f"{_NETWORK_REPOSITORIES}/doca/public_keys/nvidia-doca-debian-gpg-public-key.gpg"
_DOCA_RPM_KEY = f"{_NETWORK_REPOSITORIES}/doca/public_keys/nvidia-doca-rpm-gpg-public-key.asc"
_DOCA_APT_FINGERPRINT = "70454E6BF5D9C2D3B78709E8DC726C5E41B9CC50"
_GPU_REPOSITORIES = "https://developer.download.nvidia.com/compute/cuda/repos"
_GPU_KEYS = {
    "rhel9": ("D42D0685.pub", "610C7B14E068A878070DA4E99CD0A493D42D0685"),
    "debian13": ("8793F200.pub", "02182E60104FCDC26EAE1B8597A5D4CB8793F200"),
    "others": ("3bf863cc.pub", "EB693B3035CD5710E231E123A4B469963BF863CC"),
}
# The first release for a system that is newer than the driver. MLNX_OFED ended before Debian 13.
_FIRST_RELEASE = {
    ("mlnx_ofed", "ubuntu24.04"): (24, 4),
    ("mlnx_ofed", "debian12"): (23, 10),
    ("mlnx_ofed", "debian13"): None,
    ("doca", "ubuntu24.04"): (2, 8),
    ("doca", "debian13"): (3, 2),
}


def unsupported_system(kind: str, version: str, system: System) -> str | None:
    first = _FIRST_RELEASE.get((kind, system.name), ())
    if first is None:
        return f"there is no {NAMES[kind]} for {system.name}"
    if numbers(version) < first:
        return f"{NAMES[kind]} {version} is older than {system.name}, which needs {'.'.join(map(str, first))} or later"
    return None


def unsupported_kernel(system: System, also_supported: Sequence[str]) -> str | None:
    supported = [STOCK_KERNELS[system.name], *also_supported]
    if any(numbers(system.kernel)[: len(numbers(series))] == numbers(series) != () for series in supported):
        return None
    return f"the running kernel, {system.kernel}, is not of a supported series ({', '.join(supported)})"


def needs_rebuild(kind: str, version: str, system: System) -> bool:
    """Whether the modules come built for one kernel only. Elsewhere DKMS builds them."""
    return system.family == "redhat" and not (kind == "doca" and numbers(version) >= _FIRST_DOCA_WITH_DKMS_ONLY)


def system_tag(kind: str, version: str, system: System) -> str:
    """The system's name in NVIDIA's URLs."""
    if kind == "doca" and numbers(version) >= _FIRST_DOCA_WITH_DKMS_ONLY:
        return system.name
    if system.name == "debian12":
        return "debian12.5" if numbers(version) >= ((2, 9) if kind == "doca" else (24, 7)) else "debian12.1"
    return f"rhel{system.version}" if system.family == "redhat" else system.name


def network_repository(kind: str, version: str, system: System, url: str | None) -> Repository:
    tag, arm = system_tag(kind, version, system), system.architecture == "aarch64"
    if kind == "mlnx_ofed":
        key = _OFED_RPM_KEY if system.family == "redhat" else _OFED_KEY
        return Repository(url or f"{_NETWORK_REPOSITORIES}/mlnx_ofed/{version}/{tag}/{system.architecture}", key)
    folder = url or f"{_NETWORK_REPOSITORIES}/doca/{version}/{tag}/{'arm64-sbsa' if arm else system.architecture}"
    if system.family == "redhat":
        # Releases from before DOCA had its own key are signed with MLNX_OFED's.
        return Repository(folder, _DOCA_RPM_KEY, more_keys=[_OFED_RPM_KEY])
    if url:
        # Only some releases have the key in their folder, and so in a mirror of it.
        key = f"{url.rstrip('/')}/doca_keyring.gpg"
        return Repository(url, key, [_DOCA_APT_FINGERPRINT], more_keys=[_DOCA_APT_KEY])
    return Repository(folder, _DOCA_APT_KEY, [_DOCA_APT_FINGERPRINT])


def gpu_repository(system: System, url: str | None) -> Repository:
    architecture = "sbsa" if system.architecture == "aarch64" else system.architecture
    url = url or f"{_GPU_REPOSITORIES}/{system.name.replace('.', '')}/{architecture}"
    key, fingerprint = _GPU_KEYS.get(system.name, _GPU_KEYS["others"])
    return Repository(url, f"{url.rstrip('/')}/{key}", [fingerprint])


def fabric_manager_package(version: str, system: System) -> str:
    branch = numbers(version)[0]
    if branch >= 580:
        return "nvidia-fabricmanager"
    return "nvidia-fabric-manager" if system.family == "redhat" else f"nvidia-fabricmanager-{branch}"


def with_own_key(repository: Repository, key: str | None, fingerprints: Sequence[str] | None) -> Repository:
    """NVIDIA's fingerprint says nothing about a key that the site names."""
    pinned = fingerprints or (() if key else repository.fingerprints)
    return Repository(repository.url, key or repository.key, pinned, more_keys=() if key else repository.more_keys)
