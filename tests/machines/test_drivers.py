"""The driver roles with real apt, gpg and systemd, against stand-in packages."""

import contextlib
import shutil

import pytest

from labkit.machines.lab import Machines
from labkit.machines.plan import MIRROR_URL
from support import vendor
from support.places import unavailable
from support.site import Site, flat

pytestmark = [pytest.mark.guests, pytest.mark.timeout(1800), pytest.mark.xdist_group("containers")]

OFED, DOCA, GPU, NEWER_GPU = "24.10-3.2.5.0", "3.2.3", "580.95.05", "580.105.08"


@pytest.fixture(scope="module")
def signer():
    if not all(map(shutil.which, ["gpg", "rpmbuild", "rpmsign", "createrepo_c"])):
        unavailable("the stand-in repositories need: apt-get install gnupg rpm createrepo-c")
    with contextlib.closing(vendor.Signer()) as signer:
        yield signer


@pytest.fixture(scope="module")
def published(signer, tmp_path_factory):
    top = tmp_path_factory.mktemp("vendor")
    vendor.kernel_debs(top / "kernel")
    vendor.ofed_debs(top / "ofed", OFED)
    vendor.ofed_debs(top / "forged", OFED)
    vendor.doca_debs(top / "doca", DOCA)
    for version in (GPU, NEWER_GPU):
        vendor.gpu_debs(top / "cuda", version)
    for name, key in [
        ("kernel", "key.asc"),
        ("ofed", "key.asc"),
        ("doca", "doca_keyring.gpg"),
        ("cuda", "3bf863cc.pub"),
    ]:
        vendor.sign_debs(top / name, signer, key)
    with contextlib.closing(vendor.Signer()) as forger:
        vendor.sign_debs(top / "forged", forger, "key.asc", published_by=signer)
    return top


@pytest.fixture
def site(published, signer):
    with Machines.temporary("containers", 1) as machines:
        (machines.folder / "mirror/vendor").symlink_to(published)
        site = Site(machines)
        kernel = {"url": url("kernel"), "key": (published / "kernel/key.asc").read_text()}
        pinned = [signer.fingerprint]
        site.variables.update(slurm_enabled=False, rdma_mirrors=[kernel], verify_settle_s=0)
        site.variables.update(rdma_driver_key_fingerprints=pinned, gpu_driver_key_fingerprints=pinned)
        site.on("m1", f"touch {vendor.LOG}; apt-get update -qq; apt-get install -y -qq iputils-ping pciutils")
        yield site


def url(name):
    return f"{MIRROR_URL}/vendor/{name}"


def fabric(site, *arguments, **variables):
    return site.play("site.yml", "--tags=fabric", *arguments, **variables)


def refused(site, **variables):
    before = site.packages("m1")
    output = flat(fabric(site, fails=True, **variables).output)
    assert site.packages("m1") == before
    return output


def log(site):
    return site.on("m1", f"cat {vendor.LOG}").splitlines()


@pytest.mark.soak
def test_mlnx_ofed_from_a_repository(site):
    site.variables.update(rdma_driver_kind="mlnx_ofed", rdma_driver_version=OFED)
    site.variables.update(rdma_driver_repository=url("ofed"), rdma_driver_key=url("ofed/key.asc"))
    assert "NO_PUBKEY" in refused(site, rdma_driver_repository=url("forged"))
    site.cards("m1", kernel="6.12.3-amd64")
    assert "the running kernel, 6.12.3-amd64, is not of a supported series" in refused(site)
    site.cards("m1")
    assert "needs a reboot here (new firmware)" in refused(site, rdma_driver_update_firmware=True)

    site.on("m1", "touch /run/modules-in-use")
    assert "cannot be loaded: mlx5_ib is in use" in flat(fabric(site, fails=True).output)
    boot = site.on("m1", "cat /proc/sys/kernel/random/boot_id")
    fabric(site, rdma_allow_reboot=True)
    assert site.on("m1", "cat /proc/sys/kernel/random/boot_id") != boot
    assert fabric(site).changed == {}
    assert log(site) == ["openibd restart"] * 2 and "mlnx-fw-updater" not in site.packages("m1")
    assert site.on("m1", "ofed_info -s; ls /etc/apt/sources.list.d") == f"MLNX_OFED_LINUX-{OFED}:\n"


def test_mlnx_ofed_from_a_tarball(site, tmp_path):
    path, checksum = vendor.tarball(tmp_path, OFED)
    site.variables.update(rdma_driver_kind="mlnx_ofed", rdma_driver_version=OFED)
    site.variables.update(rdma_driver_tarball=str(path), rdma_driver_tarball_sha256=checksum)
    assert f"has the checksum {checksum}" in refused(site, rdma_driver_tarball_sha256="0" * 64)
    site.on("m1", "echo 171 > /run/installer-exit-code")
    assert "171: it is not for this system or kernel" in flat(fabric(site, fails=True).output)
    site.on("m1", "echo 2 > /run/installer-exit-code")
    fabric(site, rdma_driver_rebuild=True)
    assert log(site)[1:] == [
        "mlnxofedinstall --force --without-fw-update --add-kernel-support --skip-repo"
        " --tmpdir /var/lib/rdma-launch/ofed-build",
        "openibd restart",
    ]


def test_doca_and_the_gpu_driver(site):
    site.cards("m1", gpus=2)
    site.variables.update(rdma_driver_kind="doca", rdma_driver_version=DOCA, rdma_driver_repository=url("doca"))
    assert "not 70454E6BF5D9C2D3B78709E8DC726C5E41B9CC50" in refused(site, rdma_driver_key_fingerprints=[])
    assert "Depends: mlnx-fw-updater" in refused(site, rdma_driver_package="doca-all")
    site.variables.update(gpu_driver_version=GPU, gpu_driver_repository=url("cuda"), gpu_driver_gpudirect="peermem")
    site.variables.update(gpu_driver_extra_packages=["linux-image-amd64"], rdma_gpus_per_node=2)
    fabric(site)
    held = ["linux-image-amd64", "nvidia-fabricmanager", "nvidia-kernel-open-dkms", "nvidia-open"]
    assert site.on("m1", "apt-mark showhold").split() == held
    assert site.on("m1", "cat /sys/module/nvidia_peermem/version") == f"{GPU}\n"

    site.variables["gpu_driver_version"] = NEWER_GPU
    assert "rdma_allow_reboot" in refused(site)
    fabric(site, rdma_allow_reboot=True)
    (host,) = site.verify().values()
    assert (host["summary"]["driver"], host["summary"]["gpu_driver"]) == (f"DOCA {DOCA}-019000", NEWER_GPU)
    assert "flashed" not in log(site) and site.on("m1", "apt-mark showhold").split() == held


@pytest.mark.soak
def test_doca_and_the_gpu_driver_with_dnf(site, signer, published):
    """Debian's own dnf and rpm, on a host that says it is Rocky."""
    good, forged = published / "rpms", published / "forged-rpms"
    for folder, version in [(good, DOCA), (forged, "3.2.4")]:
        vendor.rpm(
            folder,
            "doca-ofed",
            f"{version}-019000",
            vendor.ofed_files("OFED-internal-25.10-1.2.8"),
            Recommends="mlnx-fw-updater",
            Requires="kmod-mlnx-ofa_kernel",
        )
        vendor.rpm(folder, "mlnx-fw-updater", "25.10-1", script=vendor.FLASH)
    for name in ("iproute", "iputils", "pciutils", "tar", "python3-dnf-plugin-versionlock", "kernel-core"):
        vendor.rpm(good, name, "1-1")
    vendor.rpm(good, "kernel-devel", vendor.RHEL_KERNEL.removesuffix(".x86_64"))
    # What NVIDIA's tool builds is a repository, with modules for this kernel.
    vendor.rpm(published / "modules", "kmod-mlnx-ofa_kernel", "25.10-1")
    vendor.run("createrepo_c", published / "modules")
    listing = f"[doca-kernel]\nname=built\nbaseurl={url('modules')}\ngpgcheck=0\n"
    vendor.rpm(good / "built", "doca-kernel-repo", "25.10-1", {"etc/yum.repos.d/doca-kernel-5.14.0.repo": listing})
    vendor.rpm(good, "kmod-mlnx-ofa_kernel", "25.10-0")
    script = "#!/bin/sh\necho Built single package: /tmp/doca-kernel-repo-25.10.rpm\n"
    vendor.rpm(good, "doca-extra", "1-1", {"opt/mellanox/doca/tools/doca-kernel-support": script})
    for version in (GPU, NEWER_GPU):
        vendor.rpm(good, "nvidia-driver", f"{version}-1", vendor.gpu_files(version), Epoch=3)
        vendor.rpm(good, "nvidia-open", f"{version}-1", Requires=f"nvidia-driver >= 3:{version}")
        vendor.rpm(good, "nvidia-fabricmanager", f"{version}-1", vendor.manager_files(version))
    vendor.sign_rpms(good, signer, "D42D0685.pub")
    with contextlib.closing(vendor.Signer()) as forger:
        vendor.sign_rpms(forged, forger, "D42D0685.pub", published_by=signer)
    built = "doca-kernel-repo-25.10.rpm"
    fetch = f"import urllib.request as r; r.urlretrieve('{url('rpms/built')}/{built}', '/tmp/{built}')"
    site.on("m1", f'apt-get install -y -qq --no-install-recommends rpm dnf dnf-plugins-core; python3 -c "{fetch}"')
    site.on("m1", "rm /etc/os-release; printf 'ID=rocky\\nVERSION_ID=9.4\\n' > /etc/os-release")
    site.on("m1", "mkdir -p /etc/dnf/vars; echo 9 > /etc/dnf/vars/releasever; rm /etc/dnf/plugins/local.conf")
    site.cards("m1", gpus=1, kernel=vendor.RHEL_KERNEL)
    key = {"key": url("rpms/D42D0685.pub"), "fingerprints": [signer.fingerprint]}
    site.variables.update(
        rdma_mirrors=[{"url": url("rpms"), **key}], rdma_driver_key=key["key"], rdma_only_mirrors=True
    )
    site.variables.update(rdma_driver_kind="doca", rdma_driver_version=DOCA, rdma_driver_repository=url("rpms"))
    site.variables.update(rdma_driver_rebuild=True)
    site.variables.update(
        gpu_driver_version=GPU, gpu_driver_repository=url("rpms"), gpu_driver_extra_packages=["kernel-core"]
    )
    forgery = fabric(site, rdma_driver_repository=url("forged-rpms"), rdma_driver_version="3.2.4", fails=True)
    assert "GPG check FAILED" in flat(forgery.output), forgery.output
    assert "doca" not in site.on("m1", "rpm -qa")
    fabric(site)
    assert fabric(site).changed == {}
    installed = site.on("m1", "rpm -qa")
    assert all(it in installed for it in (f"doca-ofed-{DOCA}", "ofa_kernel-25.10-1", f"nvidia-fabricmanager-{GPU}"))
    assert "mlnx-fw-updater" not in installed and NEWER_GPU not in installed
    assert "kernel-core" in site.on("m1", "cat /etc/dnf/plugins/versionlock.list")
