"""The record of what the roles have put on a host, and of what they found there.

Whether a file is ours is decided by this record alone. `uninstall.yml` undoes what it lists.
"""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from .blocks import block_of
from .rdma_launch.errors import LaunchError, refuse_newer_format
from .rdma_launch.host import system
from .rdma_launch.util.files import read

FORMAT = 1
BACKUPS = Path("/var/backups/rdma-launch")
KIT = Path("/opt/rdma-launch/kit")
SITE_FILE = "/etc/rdma-launch/site.yaml"
SLURM_CONF = "/etc/slurm/slurm.conf"
MUNGE_KEY = "/etc/munge/munge.key"
SLURM_FILES = (SLURM_CONF, "/etc/slurm/gres.conf", "/etc/slurm/cgroup.conf", MUNGE_KEY)
GRAFANA_PASSWORD = "/etc/grafana/admin-password"
NAMING_RULE = "/etc/udev/rules.d/60-rdma-persistent-naming.rules"
LAUNCHER_FILES = ("/usr/local/bin/rdma-launch", "/usr/local/share/bash-completion/completions/rdma-launch")
_SERVICES_WITH_DROP_INS = ("grafana-server", "prometheus", "prometheus-node-exporter", "slurmdbd")
# The files under the kit's own name that 0.1.0 wrote as well.
OUR_NAMES = (
    "/etc/NetworkManager/conf.d/90-rdma-launch.conf",
    "/etc/enroot/environ.d/50-rdma-launch.env",
    "/etc/exports.d/rdma-launch.exports",
    "/etc/grafana/provisioning/dashboards/rdma-launch.yaml",
    "/etc/grafana/provisioning/datasources/rdma-launch.yaml",
    "/etc/grafana/rdma-launch/fabric.json",
    "/etc/grafana/rdma-launch/training.json",
    "/etc/modprobe.d/rdma-launch-gpu.conf",
    *(f"/etc/modules-load.d/rdma-launch{part}.conf" for part in ("", "-gpu", "-ipoib", "-rxe")),
    "/etc/my.cnf.d/90-rdma-launch.cnf",
    "/etc/mysql/mariadb.conf.d/90-rdma-launch.cnf",
    SITE_FILE,
    "/etc/rdma-launch/prometheus/prometheus.yml",
    "/etc/rdma-launch/prometheus/rules/rdma-launch.yml",
    "/etc/rdma-launch/prometheus/targets/rdma-launch.json",
    "/etc/security/limits.d/zz-rdma-launch.conf",
    *(f"/etc/systemd/system/rdma-launch-{name}.service" for name in ("firewall", "health", "metrics", "rails")),
    "/etc/systemd/system/rdma-launch-health.timer",
    *(f"/etc/systemd/system/{name}.service.d/rdma-launch.conf" for name in _SERVICES_WITH_DROP_INS),
    "/etc/systemd/system/openibd.service.d/rdma-launch-peermem.conf",
    "/etc/systemd/system/slurmd.service.d/rdma-launch-memlock.conf",
    "/etc/udev/rules.d/99-rdma-launch.rules",
    "/opt/rdma-launch/health-hook",
    "/opt/rdma-launch/slurm-health-check",
    "/opt/rdma-launch/slurm-prolog",
    "/usr/local/sbin/rdma-launch-health",
)


@dataclass
class Consent:
    """The files that the operator lets this run replace, and those that it must leave as they are."""

    replace: list[str] = field(default_factory=list)
    keep: list[str] = field(default_factory=list)


# The action `change` sends it with each module, for whichever file that module comes to write.
CONSENT = Consent()


@dataclass
class OwnedFile:
    # Two while it is being replaced. Empty for a file that one of our packages is about to bring.
    checksums: list[str] = field(default_factory=list)
    # Only a block in it is ours.
    block: bool = False
    # The backup of the site's file that ours replaced.
    original: str | None = None
    # For a block: whether the file was there before, and whether its last line had no end.
    existed: bool = False
    unterminated: bool = False
    # From 0.1.0, which kept no checksums. It may hold an edit, so it is backed up before it changes.
    inherited: bool = False


@dataclass
class Ledger:
    files: dict[str, OwnedFile] = field(default_factory=dict)
    folders: list[str] = field(default_factory=list)
    # Each with the component that installed it.
    packages: dict[str, str] = field(default_factory=dict)
    # Whether each was `enabled` and `active` before the roles first changed it.
    services: dict[str, dict[str, bool]] = field(default_factory=dict)

    @classmethod
    def load(cls) -> Ledger:
        file = folder() / "ledger.json"
        if not file.exists():
            return _of_first_release() if os.path.lexists(KIT) else cls()
        try:
            stored = json.loads(file.read_bytes())
            refuse_newer_format(stored.pop("format"), FORMAT, str(file))
            return cls(**{**stored, "files": {path: OwnedFile(**it) for path, it in stored["files"].items()}})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise LaunchError.of(f"{file} is damaged: {error}", "Restore it from a backup of the host.") from None

    def note_folders(self, path: Path) -> None:
        """Record which of this folder and its parents are about to be made."""
        self.folders = sorted({*self.folders, *(str(it) for it in (path, *path.parents) if not it.exists())})


def folder() -> Path:
    return system.STATE / "ledger"


@contextlib.contextmanager
def edited() -> Iterator[Ledger]:
    """Lend the ledger for a change, and store it afterwards."""
    with system.locked("ledger"):
        ledger = Ledger.load()
        yield ledger
        _make_private(folder())
        text = json.dumps({"format": FORMAT, **asdict(ledger)}, indent=2, sort_keys=True)
        system.replace_file(folder() / "ledger.json", f"{text}\n".encode(), 0o600)


def our_part(path: str, block: bool) -> bytes | None:
    """Read the whole file or our block in it. Return None where there is neither."""
    if not os.path.isfile(path):
        return None
    data = Path(path).read_bytes()
    return (os.fsencode(block_of(os.fsdecode(data))) or None) if block else data


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def copy_of(path: str) -> Path:
    """Name the copy of what we last wrote there, against which an edit is shown."""
    return folder() / "written" / checksum(os.fsencode(path))


def back_up(path: str) -> str:
    """Copy the file, with its owner, mode and time, to a name that is still free."""
    _make_private(BACKUPS)
    stem = f"{BACKUPS / path.lstrip('/')}.{time.strftime('%Y%m%dT%H%M%S')}"
    target = Path(f"{stem}-{len(glob.glob(f'{glob.escape(stem)}*')) + 1}")
    copy_file(Path(path), target)
    return str(target)


def copy_file(source: Path, target: Path) -> None:
    found = source.stat()
    system.replace_file(target, source.read_bytes(), found.st_mode & 0o7777, (found.st_uid, found.st_gid))
    shutil.copystat(source, target)


def _make_private(path: Path) -> None:
    system.make_folder(path.parent)
    path.mkdir(mode=0o700, exist_ok=True)


def _of_first_release() -> Ledger:
    """Make the ledger of a host that 0.1.0 set up, which has the kit and no record of its files.

    That release wrote a file under another program's name only for some inventories. Such a file is taken for the
    site's unless it also has the line that the release always gave it.
    """

    def begun_with(path: str, line: str) -> bool:
        return (read(Path(path)) or "").startswith(line)

    paths = [path for path in (*OUR_NAMES, *LAUNCHER_FILES) if os.path.exists(path)]
    paths += filter(None, [system.load_state("health-prolog").get("path")])
    services = re.findall(r"^/etc/systemd/system/(rdma-launch-\w+(?:\.timer)?)", "\n".join(paths), re.MULTILINE)
    services += re.findall(r"/([\w-]+)\.service\.d/rdma-launch\.conf", "\n".join(paths))
    if begun_with(SLURM_CONF, "# Written by rdma-launch. Add to it with `slurm_settings`"):
        paths += SLURM_FILES
        services += ["munge", "slurmctld", "slurmd"]
    if "slurmdbd" in services:
        paths.append("/etc/slurm/slurmdbd.conf")
    if "grafana-server" in services:
        paths.append(GRAFANA_PASSWORD)
    if begun_with(NAMING_RULE, "# rdma-launch: devices keep"):
        paths.append(NAMING_RULE)
    for unit in glob.glob("/etc/systemd/system/*.mount"):
        if begun_with(unit, "[Unit]\nDescription=The cluster's shared folder\n"):
            paths.append(unit)
            services.append(os.path.basename(unit))
    blocks = [
        "/etc/hosts",
        "/etc/nccl.conf",
        "/etc/chrony.conf",
        "/etc/chrony/chrony.conf",
        "/etc/slurm/plugstack.conf",
    ]
    files = {
        path: OwnedFile([checksum(part)], block=path in blocks, existed=True, inherited=True)
        for path in [*paths, *blocks]
        if (part := our_part(path, path in blocks)) is not None
    }
    parents = {str(it) for path in files for it in Path(path).parents}
    folders = sorted(it for it in parents if "rdma-launch" in it or it.endswith(".service.d"))
    return Ledger(files, folders, services={name: {"enabled": False, "active": False} for name in services})
