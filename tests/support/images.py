"""A small image, built by Apptainer from this machine's Python. It has no libibverbs, and a wrong NCCL_IB_HCA.

Like VERL's images, it has a PYTHONPATH of its own, which alone leads to the module `of_the_image`.
"""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from support.needs import needs_namespace
from support.places import ROOT, unavailable

PYTHON = "/opt/python/bin/python3"
PACKAGES = f"/opt/python/lib/python{sysconfig.get_python_version()}/site-packages"
# Gives the image Ray, torch and VERL, at a path that this machine does not have.
WITH_PACKAGES = f"{sysconfig.get_path('purelib')}:{PACKAGES}:ro"
# As root, Apptainer would ask for every capability, which a sandboxed root lacks.
ROOTLESS = {"APPTAINER_USERNS": "1"}

_DEFINITION = """\
Bootstrap: localimage
From: {files}

%environment
export PATH=/opt/python/bin:/usr/bin NCCL_IB_HCA=wrong NCCL_IB_SL=7 HF_TOKEN=images CUDA_VISIBLE_DEVICES=9 MINE=images
export PYTHONPATH="${{PYTHONPATH:-"/workspace/library:"}}"
"""
_NOT_NEEDED = ("site-packages", "test", "idlelib", "ensurepip", "lib2to3", "tkinter", "config-*", "*.opt-?.pyc", "_tk*")
# Wheels expect these of the system, and Ray runs its workers through bash.
_PROGRAMS = ("sh", "bash", "env", "rm")
_LIBRARIES = ("libstdc++.so.6", "libdl.so.2", "librt.so.1", "libpthread.so.0", "libutil.so.1")


@contextlib.contextmanager
def built_image(name):
    """A `.sif` file or else a sandbox, in a folder that all users can read."""
    if not shutil.which("apptainer"):
        unavailable("needs apptainer: sudo apt-get install apptainer (Debian 13), or take conda-forge's")
    needs_namespace()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        folder.chmod(0o755)
        _gather_files(folder / "files")
        (folder / "image.def").write_text(_DEFINITION.format(files=folder / "files"))
        form = [] if name.endswith(".sif") else ["--sandbox"]
        build = [ROOT / "tools/offline", "apptainer", "--quiet", "build", *form, name, "image.def"]
        subprocess.run(build, cwd=folder, check=True)
        yield folder / name


def _gather_files(root):
    library = (root / PACKAGES.lstrip("/")).parent
    shutil.copytree(sysconfig.get_path("stdlib"), library, ignore=shutil.ignore_patterns(*_NOT_NEEDED))
    for folder in (PACKAGES, "/opt/python/bin", "/usr/bin", "/usr/lib", "/etc", "/tmp", "/var/tmp"):
        (root / folder.lstrip("/")).mkdir(parents=True)
    (root / "workspace/library").mkdir(parents=True)
    (root / "workspace/library/of_the_image.py").touch()
    for name in ("bin", "lib"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "lib64").symlink_to("usr/lib")
    for name in ("passwd", "group"):
        (root / "etc" / name).touch()
    (root / "etc/nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")
    programs = [shutil.copy(shutil.which(name), root / "usr/bin") for name in _PROGRAMS]
    programs += [shutil.copy(os.path.realpath(sys.executable), root / PYTHON.lstrip("/"))]
    (root / "opt/python/bin/python").symlink_to("python3")
    linked = subprocess.run(["ldd", *programs, *library.glob("lib-dynload/*.so")], capture_output=True, text=True)
    needed = {Path(path) for path in re.findall(r"(/\S+) \(0x", linked.stdout)}
    system = next(path.parent for path in needed if path.name == "libc.so.6")
    for path in [*needed, *(system / name for name in (*_LIBRARIES, "libgcc_s.so.1"))]:
        shutil.copy(path, root / "usr/lib")
