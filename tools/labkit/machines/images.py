"""Builds, once, what the machines boot from and install from. This is the one step that needs the network."""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from labkit.enclosure import SYSTEM_PATH, LabError
from labkit.machines.plan import MIRROR_URL

_FILES = Path(__file__).parent / "files"
_PYTHON_OF = {"bookworm": "3.11", "trixie": "3.13"}
SUITES = tuple(_PYTHON_OF)
_PLAIN = "systemd-sysv udev dbus openssh-server sudo python3 iproute2 kmod procps nftables netbase tzdata perl ucf"
_MIRRORED = """
    rdma-core ibverbs-providers ibverbs-utils rdmacm-utils infiniband-diags perftest pciutils iputils-ping opensm
    libfabric-bin munge slurmctld slurmd slurm-client slurmdbd mariadb-server chrony nfs-kernel-server nfs-common
    python3-venv ufw firewalld apt-utils rpm dnf dnf-plugins-core libucx0 python3-numpy
    prometheus prometheus-node-exporter netplan.io network-manager dkms mokutil ipset iptables
"""
_BOOT_MODULES = ("virtio_pci", "virtio_blk", "ext4", "crc32c_generic")
_UNUSED_MODULES = ("sound", "drivers/gpu", "drivers/media", "drivers/net/wireless", "drivers/usb", "drivers/scsi")


def build_image(suite: str, bootable: bool) -> Path:
    """A folder with `root` (plain Debian), `mirror`, `key`, and for guests `boot`."""
    recipe = [Path(__file__), *sorted(path for path in _FILES.rglob("*") if path.is_file() and path.suffix != ".pyc")]
    settings = " ".join([MIRROR_URL, *_launcher_needs()]).encode()
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in recipe) + settings).hexdigest()[:12]
    cache = Path(os.environ.get("RDMA_LAB_CACHE", "/var/cache/rdma-lab"))
    image = cache / f"{suite}-{digest}"
    image.mkdir(parents=True, exist_ok=True, mode=0o700)
    with open(image / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        _once(image, "root", lambda target: _build_root(suite, image, target))
        _once(image, "mirror", lambda target: _build_mirror(suite, image, target))
        if bootable:
            _once(image, "boot", lambda target: _build_boot(suite, image, target))
    return image


def _launcher_needs() -> list[str]:
    """Python 3.10 has no tomllib, and the launcher need not be installed."""
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    return re.findall(r'"([^"]+)"', project.partition("\ndependencies = [")[2].partition("]\n")[0])


def _once(image: Path, part: str, build: Callable[[Path], None]) -> None:
    if not (image / part).exists():
        print(f"Building {image / part}; this takes a minute or two, once.", file=sys.stderr)
        partial = image / f"{part}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        build(partial)
        partial.rename(image / part)


def _build_root(suite: str, image: Path, root: Path) -> None:
    (image / "key").unlink(missing_ok=True)
    _run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "lab", "-f", image / "key")
    (image / "debs/partial").mkdir(parents=True, exist_ok=True)
    archives = shlex.quote(f"Dir::Cache::archives={image}/debs")
    download = f"APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get -y -d -o {archives} install {' '.join(_MIRRORED.split())}"
    # Then as for a host that has nothing: a mirror also holds what is installed already.
    _bootstrap(suite, root, _PLAIN, f"{download} && {download} {_PLAIN} -o Dir::State::status=/dev/null")
    shutil.copytree(_FILES / "root", root, dirs_exist_ok=True)
    for stale in ["etc/hostname", "etc/resolv.conf", "etc/apt/sources.list"]:
        (root / stale).unlink(missing_ok=True)
    (root / "etc/apt/sources.list").write_text(f"deb [trusted=yes] {MIRROR_URL}/debs ./\n")
    _run("chroot", root, "useradd", "--create-home", "--shell", "/bin/bash", "--password", "*", "admin")
    _run("chroot", root, "systemctl", "enable", "lab-network", "nftables")
    _run("chroot", root, "systemctl", "mask", "getty.target", "apt-daily.timer", "apt-daily-upgrade.timer")
    _run("chroot", root, "py3compile", "/usr/lib/python3/dist-packages")
    shutil.copy(image / "key.pub", root / "etc/ssh/lab_key.pub")


def _build_mirror(suite: str, image: Path, mirror: Path) -> None:
    (mirror / "debs").mkdir(parents=True)
    for package in (image / "debs").glob("*.deb"):
        os.link(package, mirror / "debs" / package.name.replace("%3a", "_"))
    (mirror / "debs/Packages").write_text(_run("apt-ftparchive", "packages", ".", cwd=mirror / "debs"))
    (mirror / "debs/Release").write_text(_run("apt-ftparchive", "release", ".", cwd=mirror / "debs"))
    wheels = ["--only-binary=:all:", f"--python-version={_PYTHON_OF[suite]}", f"--dest={mirror}/wheels"]
    _run(sys.executable, "-m", "pip", "download", *wheels, *_launcher_needs())


def _build_boot(suite: str, image: Path, boot: Path) -> None:
    builder, disk = boot / "builder", boot / "disk"
    boot.mkdir()
    apt = 'cd "$1/tmp" && APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get download'
    kernel = 'linux-image-$(ls "$1/lib/modules")'
    _bootstrap(suite, builder, "linux-headers-amd64 make busybox-static", f"{apt} {kernel}")
    (release,) = (path.name for path in (builder / "lib/modules").iterdir())
    shutil.copy(_FILES / "lab_dcb.c", builder / "root")
    (builder / "root/Kbuild").write_text("obj-m := lab_dcb.o\n")
    _run("chroot", builder, "make", "-C", f"/lib/modules/{release}/build", "M=/root", "modules")
    _run("dpkg-deb", "-x", next((builder / "tmp").glob("linux-image*.deb")), builder / "kernel")
    shutil.copy(builder / f"kernel/boot/vmlinuz-{release}", boot / "kernel")

    _run("cp", "-a", image / "root", disk)
    modules = disk / "lib/modules" / release
    shutil.move(builder / "kernel/lib/modules" / release, modules)
    for folder in _UNUSED_MODULES:
        shutil.rmtree(modules / "kernel" / folder)
    shutil.copy(builder / "root/lab_dcb.ko", modules)
    (disk / "etc/modules-load.d/lab.conf").write_text("virtio_net\nlab_dcb\n")
    _run("depmod", "-b", disk, release)
    _build_initrd(boot, builder / "bin/busybox", disk, release)
    _run("mke2fs", "-q", "-t", "ext4", "-d", disk, boot / "disk.raw", "6G")
    for tree in (builder, disk):
        shutil.rmtree(tree)


def _build_initrd(boot: Path, busybox: Path, disk: Path, release: str) -> None:
    """Only enough to mount the disk: Debian's own takes long under emulation."""
    tree = boot / "builder/initrd"
    tree.mkdir()
    needed = _run("modprobe", "-d", disk, "-S", release, "--show-depends", "-a", *_BOOT_MODULES).splitlines()
    modules = dict.fromkeys(Path(line.split()[1]) for line in needed if line.startswith("insmod"))
    for file in [busybox, *modules]:
        shutil.copy(file, tree)
    steps = [*(f"insmod /{module.name}" for module in modules), "mkdir -p /dev /disk", "mount -t devtmpfs dev /dev"]
    lines = [f"/busybox {step}" for step in [*steps, "mount -t ext4 /dev/vda /disk"]]
    (tree / "init").write_text("\n".join(["#!/busybox sh", *lines, "exec /busybox switch_root /disk /sbin/init\n"]))
    (tree / "init").chmod(0o755)
    _run("sh", "-c", "ls | ./busybox cpio -o -H newc > ../../initrd", cwd=tree)


def _bootstrap(suite: str, target: Path, packages: str, hook: str) -> None:
    options = ["--variant=apt", "--dpkgopt=path-exclude=/usr/share/man/*", "--dpkgopt=force-unsafe-io"]
    options += [f"--include={packages.replace(' ', ',')}", f"--customize-hook={hook}", "--skip=cleanup/tmp"]
    _run("unshare", "--mount", "mmdebstrap", "--mode=root", *options, suite, target)


def _run(*command: str | Path, cwd: Path | None = None) -> str:
    env = {**os.environ, "PATH": SYSTEM_PATH}
    done = subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        raise LabError(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-3000:]}")
    return done.stdout
