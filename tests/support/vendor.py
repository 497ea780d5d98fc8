"""Stand-ins for NVIDIA's repositories and tarball: the real names, dependencies, flags and exit codes, and no driver.

The kernel modules are object files that hold only a version. Real DKMS builds, signs and installs them.
"""

import functools
import hashlib
import subprocess
import tarfile
import tempfile
from pathlib import Path

LOG = "/var/log/vendor.log"
KERNEL = "6.1.0-lab"
NEWER_KERNEL = "6.1.1-lab"
RHEL_KERNEL = "5.14.0-427.el9.x86_64"
NEWER_RHEL_KERNEL = "5.14.0-503.el9.x86_64"
RUNNING = "$(cat /proc/sys/kernel/osrelease)"

OPENIBD = (
    f'#!/bin/sh\necho "openibd $*" >> {LOG}\ntest ! -e /run/modules-in-use || {{ echo "mlx5_ib is in use"; exit 1; }}\n'
)
UNIT = "[Service]\nExecStart=/bin/sleep infinity\n[Install]\nWantedBy=multi-user.target\n"
FLASH = f'[ "$RUN_FW_UPDATER" = no ] || echo flashed >> {LOG}'
# While /run/cut-off holds a package's name, its script ends the dpkg that runs it, once.
CUT_OFF = 'if grep -qsx "$DPKG_MAINTSCRIPT_PACKAGE" /run/cut-off; then rm /run/cut-off; kill -9 $PPID; fi'
INSTALLER = f"""#!/bin/sh
echo "mlnxofedinstall $*" >> {LOG}
for word; do case $word in
    --force|--without-fw-update|--force-fw-update|--add-kernel-support|--skip-repo|--hpc|--all|-q) ;;
    --tmpdir) ;;
    /*) test -d "$word" || exit 22 ;;
    *) echo "Unsupported installation option: '$word'"; exit 22 ;;
esac; done
code=$(cat /run/installer-exit-code 2>/dev/null || echo 0)
case $code in 0|2) ;; *) exit "$code" ;; esac
case "$*" in *--without-fw-update*) ;; *) echo flashed >> {LOG} ;; esac
cp -r "$(dirname "$0")/files/." /
depmod {KERNEL}
exit "$code"
"""
# Like NVIDIA's, it takes packages by a part of their name, and all that depend on them.
UNINSTALLER = f"""#!/bin/sh
named=$(dpkg-query -Wf '${{Package}} ' '*mlnx*' '*ofed*' '*mft*' '*ibmad*' '*openmpi*' 2>/dev/null)
all=$(apt-get -s remove $named | awk '/^Remv/ {{print $2}}' | xargs)
printf 'The following packages will be removed:\\n%s\\n' "$all"
case "$*" in *--dry-run*) exit ;; esac
echo "ofed_uninstall.sh $*" >> {LOG}
apt-get purge -y $all
"""
RPM_UNINSTALLER = f"""#!/bin/sh
command="rpm -e --allmatches --nodeps $(rpm -qa '*mlnx*' '*ofed*' mft libibmad | xargs)"
echo "$command"
case "$*" in *--dry-run*) exit ;; esac
echo "ofed_uninstall.sh $*" >> {LOG}
$command
"""
# A file /etc/lab-breaks/SOURCE-KERNEL makes that build fail.
BUILD = """#!/bin/sh
test ! -e "/etc/lab-breaks/$1" || { echo "error: implicit declaration of function"; exit 1; }
for object in *.object; do cp "$object" "${object%.object}.ko"; done
"""
# The kernel's sign-file: a detached PKCS#7 signature, its length, and a mark.
SIGN_FILE = """#!/usr/bin/python3
import struct, subprocess, sys
digest, key, certificate, module = sys.argv[1:]
command = f"openssl cms -sign -binary -noattr -nocerts -outform DER -md {digest} -in {module} -inkey {key} -signer"
signature = subprocess.check_output([*command.split(), certificate])
with open(module, "ab") as file:
    file.write(signature + struct.pack(">5B3xI", 0, 0, 2, 0, 0, len(signature)) + b"~Module signature appended~\\n")
"""


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, **options).stdout


def ofed_files(label, packages=""):
    listing = f'[ "$1" = -s ] || printf "%s\\n" ------- {packages}\n'
    return {"usr/bin/ofed_info": f"#!/bin/sh\necho {label}:\n{listing}", "etc/init.d/openibd": OPENIBD}


@functools.cache
def kernel_module(version):
    source = f'const char version[] __attribute__((section(".modinfo"))) = "version={version}";'
    with tempfile.TemporaryDirectory() as folder:
        run("gcc", "-c", "-xc", "-o", f"{folder}/module", "-", input=source.encode())
        return Path(folder, "module").read_bytes()


def rdma_modules(kernel, folder, version):
    return {f"usr/lib/modules/{kernel}/{folder}/{name}.ko": kernel_module(version) for name in ("mlx5_core", "mlx5_ib")}


def dkms_package(source, version, modules):
    """The files and scripts of a package that, like NVIDIA's, builds for the running kernel and hides a failure."""
    settings = [f"PACKAGE_NAME={source}", f"PACKAGE_VERSION={version}", f'MAKE[0]="./build {source}-$kernelver"']
    settings += ["CLEAN=true", "AUTOINSTALL=yes"]
    for index, name in enumerate(modules):
        settings += [f"BUILT_MODULE_NAME[{index}]={name}", f"DEST_MODULE_LOCATION[{index}]=/updates"]
        settings += [f"STRIP[{index}]=no"]
    files = {f"{name}.object": kernel_module(version) for name in modules}
    files.update({"dkms.conf": "\n".join([*settings, ""]), "build": BUILD})
    return {
        "files": {f"usr/src/{source}-{version}/{name}": content for name, content in files.items()},
        "script": f"dkms install {source}/{version} -k {RUNNING} || true",
        "before_removal": f"dkms remove {source}/{version} --all || true",
    }


def gpu_package(version):
    package = dkms_package("nvidia", version, ["nvidia", "nvidia-uvm"])
    return {**package, "files": {**package["files"], **gpu_files(version)}}


def header_files(kernel):
    files = {"include/version.h": "", ".config": 'CONFIG_MODULE_SIG_HASH="sha256"\n', "scripts/sign-file": SIGN_FILE}
    return {f"usr/lib/modules/{kernel}/build/{name}": text for name, text in files.items()}


def image_files(kernel):
    return {f"boot/vmlinuz-{kernel}": "", **rdma_modules(kernel, "kernel/drivers", "5.0-0")}


def gpu_files(version):
    smi = (
        '#!/bin/sh\ngrep -l 0x0302 /sys/bus/pci/devices/*/class | nl -v0 | sed -E "s/ *([0-9]+).*/GPU \\1: stand-in/"\n'
    )
    return {
        "usr/lib/lab-modules/nvidia": f"{version}\n",
        "usr/bin/nvidia-smi": smi,
        "usr/lib/systemd/system/nvidia-persistenced.service": UNIT,
    }


def manager_files(version):
    return {
        "usr/bin/nv-fabricmanager": f"#!/bin/sh\necho Fabric Manager version is : {version}\n",
        "usr/lib/systemd/system/nvidia-fabricmanager.service": UNIT,
    }


def write_tree(root, files):
    for name, content in files.items():
        data = content if isinstance(content, bytes) else content.encode()
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
        (root / name).chmod(0o755 if data.startswith(b"#!") else 0o644)


class Signer:
    def __init__(self):
        # gpg's socket path must be short.
        self.home = tempfile.TemporaryDirectory()
        self.gpg("--quick-generate-key", "Stand-in vendor", "rsa2048", "sign", "never")
        listing = self.gpg("--with-colons", "--list-keys").decode()
        self.fingerprint = next(line.split(":")[9] for line in listing.splitlines() if line.startswith("fpr"))

    def gpg(self, *words):
        return run("gpg", f"--homedir={self.home.name}", "--batch", "--yes", "--passphrase=", *words)

    def close(self):
        run("gpgconf", f"--homedir={self.home.name}", "--kill", "gpg-agent")
        self.home.cleanup()


def deb(folder, name, version, files=None, script="", before_removal="", **relations):
    folder.mkdir(parents=True, exist_ok=True)
    fields = {"Package": name, "Version": version, "Architecture": "all", "Maintainer": "none", **relations}
    control = "".join(f"{key}: {value}\n" for key, value in fields.items()) + "Description: stand-in\n"
    with tempfile.TemporaryDirectory() as tree:
        scripts = {"DEBIAN/postinst": f"#!/bin/sh\n{script}\n", "DEBIAN/prerm": f"#!/bin/sh\n{before_removal}\n"}
        write_tree(Path(tree), {**(files or {}), "DEBIAN/control": control, **scripts})
        Path(tree).chmod(0o755)
        run("dpkg-deb", "--build", "-Znone", tree, folder)


def sign_debs(folder, signer, key_name, published_by=None):
    (folder / "Packages").write_bytes(run("apt-ftparchive", "packages", ".", cwd=folder))
    label = ["-oAPT::FTPArchive::Release::Label=NVIDIA CUDA"] if folder.name == "cuda" else []
    (folder / "Release").write_bytes(run("apt-ftparchive", *label, "release", ".", cwd=folder))
    signer.gpg("--clearsign", f"--output={folder}/InRelease", folder / "Release")
    armour = [] if key_name.endswith(".gpg") else ["--armor"]
    (folder / key_name).write_bytes((published_by or signer).gpg(*armour, "--export"))


def kernel_debs(folder):
    for kernel in (KERNEL, NEWER_KERNEL):
        deb(folder, f"linux-headers-{kernel}", "1", header_files(kernel))
        deb(folder, f"linux-image-{kernel}", "1", image_files(kernel), f"depmod {kernel}")
    deb(folder, "linux-image-amd64", "1", Depends=f"linux-image-{KERNEL}")
    # DKMS is Debian's own. It compiles nothing here, so it is spared its compiler.
    for tool in ("gcc", "make", "dpkg-dev", "lsof", "ethtool"):
        deb(folder, tool, "99")


def ofed_stack(folder, label, version, mft):
    """What MLNX_OFED and DOCA share. Returns the dependencies of a profile, which are on exact versions."""
    marked, library = f"{version}.OFED.{version}-1", f"{version.replace('.', '')}mlnx54-1"
    scripts = {**ofed_files(label, "libibmad5 mft"), "usr/sbin/ofed_uninstall.sh": UNINSTALLER}
    modules = dkms_package("mlnx-ofed-kernel", version, ["mlx5_core", "mlx5_ib"])
    deb(folder, "mlnx-fw-updater", marked, script=FLASH)
    deb(folder, "ofed-scripts", marked, scripts)
    deb(folder, "mlnx-ofed-kernel-dkms", marked, **modules, Depends="dkms")
    deb(folder, "libibmad5", library)
    deb(folder, "mft", mft)
    return f"ofed-scripts (= {marked}), mlnx-ofed-kernel-dkms (= {marked}), libibmad5 (= {library}), mft (= {mft})"


def ofed_debs(folder, version):
    stack = ofed_stack(folder, f"MLNX_OFED_LINUX-{version}", version.partition("-")[0], "4.30.1-113")
    # A file that DOCA has in another package, so that installing over this one fails.
    deb(folder, "mlnx-tools", "24.10.0-1.2410068", {"usr/bin/ibdev2netdev": "old"}, before_removal=CUT_OFF)
    deb(folder, "mlnx-ofed-hpc", version, Depends=f"{stack}, mlnx-tools", Recommends="mlnx-fw-updater")


def doca_debs(folder, version):
    stack = ofed_stack(folder, "OFED-internal-25.10-1.2.8", "25.10", "4.34.1-10")
    deb(folder, "doca-tools", version, {"usr/bin/ibdev2netdev": "new"}, CUT_OFF)
    deb(folder, "doca-ofed", f"{version}-019000", Depends=f"{stack}, doca-tools", Recommends="mlnx-fw-updater")
    deb(folder, "doca-all", f"{version}-019000", Depends="doca-ofed, mlnx-fw-updater")


def gpu_debs(folder, version):
    deb(folder, "nvidia-kernel-open-dkms", f"{version}-1", **gpu_package(version), Depends="dkms")
    # A loose dependency, so that only the pin keeps the parts at one version.
    deb(folder, "nvidia-open", f"{version}-1", Depends=f"nvidia-kernel-open-dkms (>= {version})")
    deb(folder, "nvidia-fabricmanager", f"{version}-1", manager_files(version))
    deb(folder, "mft", "4.35.0.159-1")


def tarball(folder, version):
    name = f"MLNX_OFED_LINUX-{version}-debian12.5-x86_64"
    files = {**ofed_files(f"MLNX_OFED_LINUX-{version}"), **rdma_modules(KERNEL, "updates", version)}
    files = {f"files/{path}": content for path, content in files.items()}
    write_tree(folder / name, {**files, "mlnxofedinstall": INSTALLER})
    with tarfile.open(folder / f"{name}.tgz", "w:gz") as archive:
        archive.add(folder / name, name)
    return folder / f"{name}.tgz", hashlib.sha256((folder / f"{name}.tgz").read_bytes()).hexdigest()


def rpm(folder, name, version, files=None, script="", before_removal="", **relations):
    folder.mkdir(parents=True, exist_ok=True)
    number, release = version.split("-")
    with tempfile.TemporaryDirectory() as top:
        write_tree(Path(top, "files"), files or {})
        fields = {"Name": name, "Version": number, "Release": release, "Summary": "stand-in", "License": "none"}
        lines = [f"{key}: {value}" for key, value in {**fields, "AutoReqProv": "no", **relations}.items()]
        lines += ["%description", "%install", f"cp -r {top}/files/. %{{buildroot}}" if files else ""]
        lines += ["%post -p <lua>", f"os.execute([[{script}]])"] if script else []
        lines += ["%preun -p <lua>", f"os.execute([[{before_removal}]])"] if before_removal else []
        Path(top, "spec").write_text("\n".join([*lines, "%files", *(f"/{path}" for path in files or {}), ""]))
        macros = [
            f"_topdir {top}",
            f"_dbpath {top}/db",
            f"_rpmdir {folder}",
            "_build_name_fmt %%{NAME}-%%{VERSION}-%%{RELEASE}.rpm",
            "__os_install_post %{nil}",
            "_build_id_links none",
        ]
        run("rpmbuild", "-bb", *(f"--define={macro}" for macro in macros), f"{top}/spec")


def rocky_rpms(folder):
    """Two kernels, and EPEL's dkms with the dependency that brings in the newer. Debian's dkms does the work."""
    for kernel in (RHEL_KERNEL, NEWER_RHEL_KERNEL):
        version = kernel.removesuffix(".x86_64")
        rpm(folder, "kernel-core", version, image_files(kernel), f"depmod {kernel}", Provides="installonlypkg(kernel)")
        rpm(folder, "kernel-devel", version, header_files(kernel), Provides="installonlypkg(kernel)")
        rpm(folder, "kernel-devel-matched", version, Requires=f"kernel-core = {version}, kernel-devel = {version}")
    rpm(folder, "dkms", "3.2.1-1.el9", Requires="(kernel-devel-matched if kernel-core)")
    for name in ("epel-release", "iproute", "iputils", "pciutils", "tar", "python3-dnf-plugin-versionlock"):
        rpm(folder, name, "1-1")


def ofed_rpms(folder, profile, version, label, release, mft):
    marked, library = f"{release}-OFED.{release}", f"{release.replace('.', '')}mlnx54-1"
    scripts = {**ofed_files(label, "libibmad mft"), "usr/sbin/ofed_uninstall.sh": RPM_UNINSTALLER}
    modules = dkms_package("mlnx-ofa_kernel", release, ["mlx5_core", "mlx5_ib"])
    rpm(folder, "ofed-scripts", marked, scripts)
    rpm(folder, "mlnx-ofa_kernel-dkms", marked, **modules, Requires="dkms")
    rpm(folder, "libibmad", library, Provides="libibmad.so.5()(64bit)")
    rpm(folder, "mft", mft)
    # One file in two packages, so that installing DOCA over MLNX_OFED fails.
    needs = f"ofed-scripts = {marked}, mlnx-ofa_kernel-dkms = {marked}, libibmad = {library}, mft >= {mft}"
    rpm(folder, profile, version, {"usr/bin/ibdev2netdev": profile}, Requires=needs)


def gpu_rpms(folder, version):
    rpm(folder, "nvidia-driver", f"{version}-1", **gpu_package(version), Epoch=3, Requires="dkms")
    rpm(folder, "nvidia-open", f"{version}-1", Requires=f"nvidia-driver >= 3:{version}")
    rpm(folder, "nvidia-fabricmanager", f"{version}-1", manager_files(version))
    rpm(folder, "mft", "4.35.0.159-1")


def sign_rpms(folder, signer, key_name, published_by=None):
    macros = [f"_gpg_name {signer.fingerprint}", f"_gpg_path {signer.home.name}", "__gpg /usr/bin/gpg"]
    run("rpmsign", "--addsign", *(f"--define={macro}" for macro in macros), *folder.glob("*.rpm"))
    run("createrepo_c", folder)
    (folder / key_name).write_bytes((published_by or signer).gpg("--armor", "--export"))
