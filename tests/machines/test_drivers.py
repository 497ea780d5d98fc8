"""The driver roles with real apt, dnf, DKMS, gpg and systemd, against stand-in packages."""

import base64
import contextlib
import json
import re
import shutil

import pytest

from labkit.machines.lab import Machines
from labkit.machines.plan import MIRROR_URL
from support import vendor
from support.places import ROOT, unavailable
from support.site import Site, flat

pytestmark = [pytest.mark.guests, pytest.mark.timeout(1800), pytest.mark.xdist_group("containers")]

OFED, DOCA, GPU, NEWER_GPU = "24.10-3.2.5.0", "3.2.3", "580.95.05", "580.105.08"


@pytest.fixture(scope="module")
def signer():
    if not all(map(shutil.which, ["gcc", "gpg", "rpmbuild", "rpmsign", "createrepo_c"])):
        unavailable("the stand-in repositories need: apt-get install gcc gnupg rpm createrepo-c")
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
    for version in ("23.02.7-1", "24.05.4-1"):
        vendor.deb(top / "site", "slurm-smd", version, Depends="libibmad5")
        for part in ("slurmd", "client"):
            vendor.deb(top / "site", f"slurm-smd-{part}", version, Depends=f"slurm-smd (= {version})")
    vendor.deb(top / "site", "slurm-smd-sackd", "24.05.4-1", Depends="slurm-smd (= 24.05.4-1)")
    vendor.deb(top / "site", "openmpi-bin", "4.1.4-3")
    vendor.deb(top / "site", "site-tool", "1", Depends="libibmad5 (<< 2500)")
    vendor.deb(top / "site", "needs-a-kernel", "1", Depends=f"linux-image-{vendor.NEWER_KERNEL}")
    for name, key in [
        ("site", "key.asc"),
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


def module(site, which, fails=False, check=False, collect_into=None, **options):
    """Runs one module, which is much quicker than site.yml, and returns its result."""
    playbook = site.machines.folder / "module.json"
    options["sources"] = {
        "mirrors": site.variables["rdma_mirrors"],
        "collect_into": collect_into,
        "only_mirrors": "rdma_only_mirrors" in site.variables,
    }
    tasks = [
        {f"rdma_launch.cluster.{which}": options, "register": "it", "ignore_errors": True, "check_mode": check},
        {"debug": {"msg": "RESULT {{ it | to_json | b64encode }}"}},
    ]
    playbook.write_text(json.dumps([{"hosts": "m1", "gather_facts": False, "become": True, "tasks": tasks}]))
    result = json.loads(base64.b64decode(re.search(r"RESULT ([\w+/=]+)", site.play(str(playbook)).output)[1]))
    assert result["failed"] == fails, result.get("msg", result)
    return result


def ofed(site, stage, fails=False, **options):
    """The ofed module, with the inventory's settings."""
    given = {name: site.variables.get(f"rdma_driver_{name}") for name in ("kind", "version", "repository", "key")}
    given["fingerprints"] = site.variables["rdma_driver_key_fingerprints"]
    return module(site, "ofed", fails, **{**given, "stage": stage, **options})


def collected(site):
    """What a bundle would hold of the RDMA driver."""
    site.on("m1", "mkdir -p /var/tmp/bundle/packages")
    ofed(site, "fetch", collect_into="/var/tmp/bundle")
    return site.on("m1", "ls /var/tmp/bundle/packages")


def use_doca(site, folder="doca"):
    site.variables.update(rdma_driver_kind="doca", rdma_driver_version=DOCA, rdma_driver_repository=url(folder))


def apt_install(site, folders, packages):
    """As the site did before we came."""
    lines = "".join(f"deb [trusted=yes] {url(folder)} ./\n" for folder in ["kernel", *folders])
    listing = "/etc/apt/sources.list.d/before.list"
    install = f"apt-get install -y -qq --no-install-recommends --allow-downgrades {packages}"
    site.on("m1", f"printf '{lines}' > {listing}; apt-get update -qq; {install}; rm {listing}")


def add_cuda_repository(site):
    """With the pin that cuda-keyring brings."""
    site.on("m1", f"echo 'deb [trusted=yes] {url('cuda')} ./' > /etc/apt/sources.list.d/cuda.list")
    site.on(
        "m1", "printf 'Package: *\\nPin: release l=NVIDIA CUDA\\nPin-Priority: 600\\n' > /etc/apt/preferences.d/cuda"
    )
    site.on("m1", "rm -f /run/rdma-launch-apt-updated")


def built(site, kernel):
    """What DKMS has installed for a kernel."""
    lines = site.on("m1", f"dkms status -k {kernel} 2>/dev/null").splitlines()
    return [line.partition(",")[0] for line in lines if f", {kernel}," in line and ": installed" in line]


def break_build(site, source, kernel):
    site.on("m1", f"mkdir -p /etc/lab-breaks; touch /etc/lab-breaks/{source}-{kernel}")


def boot_id(site):
    return site.on("m1", "cat /proc/sys/kernel/random/boot_id")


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
    boot = boot_id(site)
    fabric(site, rdma_allow_reboot=True)
    assert boot_id(site) != boot
    assert fabric(site).changed == {}
    assert log(site) == ["openibd restart"] * 2 and "mlnx-fw-updater" not in site.packages("m1")
    assert site.on("m1", "ofed_info -s; ls /etc/apt/sources.list.d") == f"MLNX_OFED_LINUX-{OFED}:\n"


def test_mlnx_ofed_from_a_tarball(site, published):
    path, checksum = vendor.tarball(published, OFED)
    site.variables.update(rdma_driver_kind="mlnx_ofed", rdma_driver_version=OFED)
    site.variables.update(rdma_driver_tarball=str(path), rdma_driver_tarball_sha256=checksum)
    before = site.packages("m1")
    assert f"has the checksum {checksum}" in ofed(site, "apply", True, tarball=url(path.name), sha256="0" * 64)["msg"]
    assert site.packages("m1") == before
    site.on("m1", "echo 171 > /run/installer-exit-code")
    message = ofed(site, "apply", True, tarball=url(path.name), sha256=checksum)["msg"]
    assert "171: it is not for this system or kernel" in message
    site.on("m1", "echo 2 > /run/installer-exit-code")
    fabric(site, rdma_driver_rebuild=True)
    assert log(site)[1:] == [
        "mlnxofedinstall --force --without-fw-update --add-kernel-support --skip-repo"
        " --tmpdir /var/lib/rdma-launch/ofed-build",
        "openibd restart",
    ]


def test_doca_and_the_gpu_driver(site):
    site.cards("m1", gpus=2)
    use_doca(site)
    add_cuda_repository(site)
    site.variables.update(gpu_driver_version=GPU, gpu_driver_repository=url("cuda"), gpu_driver_gpudirect="peermem")
    site.variables.update(gpu_driver_extra_packages=["linux-image-amd64"], rdma_gpus_per_node=2)
    fabric(site)
    held = ["linux-image-amd64", "nvidia-fabricmanager", "nvidia-kernel-open-dkms", "nvidia-open"]
    assert site.on("m1", "apt-mark showhold").split() == held
    assert site.on("m1", "cat /sys/module/nvidia_peermem/version") == f"{GPU}\n"
    assert built(site, vendor.KERNEL) == ["mlnx-ofed-kernel/25.10", f"nvidia/{GPU}"]
    assert "mft\t4.34.1-10" in site.packages("m1")

    site.variables["gpu_driver_version"] = NEWER_GPU
    plan = {"stage": "plan", "version": NEWER_GPU}
    assert "rdma_allow_reboot" in (refusal := module(site, "gpu_driver", True, **plan))["msg"] and refusal["reboot"]
    fabric(site, rdma_allow_reboot=True)
    (host,) = site.verify().values()
    assert (host["summary"]["driver"], host["summary"]["gpu_driver"]) == (f"DOCA {DOCA}-019000", NEWER_GPU)
    assert "flashed" not in log(site) and site.on("m1", "apt-mark showhold").split() == held


@pytest.mark.soak
def test_what_is_known_before_doca_is_installed(site):
    use_doca(site)
    add_cuda_repository(site)
    before = site.packages("m1")
    assert "not 70454E6BF5D9C2D3B78709E8DC726C5E41B9CC50" in ofed(site, "fetch", True, fingerprints=[])["msg"]
    assert "Depends: mlnx-fw-updater" in ofed(site, "fetch", True, package="doca-all")["msg"]
    reboots = [ofed(site, "plan", check=True, management_on_card=it)["reboot"] for it in (True, False)]
    assert reboots == [True, False]
    site.on("m1", "mkdir /sys/module/nouveau")
    assert module(site, "gpu_driver", check=True, stage="plan", version=GPU)["reboot"]
    assert "mft_4.34.1-10_all.deb" in collected(site) and site.packages("m1") == before


@pytest.mark.soak
def test_nothing_is_restarted_or_rebooted_without_modules_for_the_kernel_that_boots(site):
    running, newer = vendor.KERNEL, vendor.NEWER_KERNEL
    apt_install(site, [], f"linux-image-{running} linux-image-{newer}")
    use_doca(site)
    for kernel in (running, newer):
        break_build(site, "mlnx-ofed-kernel", kernel)
    for kernel in (running, newer):
        message = ofed(site, "apply", True, allow_reboot=True)["msg"]
        assert f"not ready for kernel {kernel}: its mlx5_core was not built" in message
        assert "implicit declaration" in message and log(site) == []
        site.on("m1", f"rm /etc/lab-breaks/*-{kernel}")
    assert not ofed(site, "apply")["reboot"] and log(site) == ["openibd restart"]
    assert built(site, newer) == ["mlnx-ofed-kernel/25.10"]

    site.cards("m1", gpus=1)
    site.on("m1", "mkdir /sys/module/nouveau")
    site.variables.update(gpu_driver_version=GPU, gpu_driver_repository=url("cuda"), rdma_allow_reboot=True)
    site.on("m1", f"dkms remove mlnx-ofed-kernel/25.10 -k {newer}")
    assert f"would start kernel {newer}, which lacks mlnx-ofed-kernel" in refused(site)
    site.on("m1", f"dkms autoinstall -k {newer}")
    break_build(site, "nvidia", newer)
    boot = boot_id(site)
    assert f"the GPU driver is not ready for kernel {newer}" in flat(fabric(site, fails=True).output)
    assert boot_id(site) == boot
    site.on("m1", f"""rm /etc/lab-breaks/*; echo '{{"gpus": 1, "kernel": "{newer}"}}' > /etc/lab.json""")
    fabric(site)
    assert boot_id(site) != boot and f"nvidia/{GPU}" in built(site, newer)


@pytest.mark.soak
def test_secure_boot_needs_an_enrolled_key(site):
    """Plain files stand for the firmware's variables."""
    variables = "/sys/firmware/efi/efivars"
    site.on("m1", f"mount -t tmpfs none /sys/firmware; mkdir -p {variables}")
    site.on("m1", f"printf '\\6\\0\\0\\0\\1' > {variables}/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c")
    use_doca(site)
    assert "/var/lib/dkms/mok.pub, does not exist yet" in ofed(site, "plan", True, check=True)["msg"]
    assert "the GPU driver from loading" in module(site, "gpu_driver", True, stage="plan", version=GPU)["msg"]
    apt_install(site, [], "openssl")
    # The commands that the manual gives.
    site.on("m1", re.search(r"```sh\n(mkdir.*?)mokutil", (ROOT / "docs/drivers.md").read_text(), re.DOTALL)[1])
    assert "is not enrolled" in ofed(site, "apply", True)["msg"] and "doca" not in site.packages("m1")
    site.on("m1", f"cat /var/lib/dkms/mok.pub > {variables}/MokListRT-605dab50-e046-4300-abb6-3dd810dd8b23")
    settings = "/etc/dkms/framework.conf.d"
    site.on("m1", f"mkdir -p {settings}; echo sign_file=/bin/true > {settings}/site.conf")
    assert "mlx5_core.ko is unsigned" in ofed(site, "apply", True)["msg"] and log(site) == []
    site.on("m1", f"rm {settings}/site.conf")
    ofed(site, "apply")
    assert site.on("m1", f"modinfo -k {vendor.KERNEL} -F signer mlx5_core") == "DKMS module signing key\n"


@pytest.mark.soak
def test_doca_replaces_mlnx_ofed_with_nvidias_uninstaller(site):
    apt_install(site, ["ofed"], f"linux-headers-{vendor.KERNEL} mlnx-ofed-hpc")
    site.on("m1", "mkdir /etc/infiniband; echo IPOIB_LOAD=no > /etc/infiniband/openib.conf")
    use_doca(site)
    before = site.packages("m1")
    assert "MLNX_OFED (libibmad5 mft mlnx-ofed-hpc" in ofed(site, "plan", check=True)["pending"][0]
    assert "404" in ofed(site, "apply", True, repository=url("gone"), key=url("doca/doca_keyring.gpg"))["msg"]
    assert site.packages("m1") == before
    site.on("m1", "echo mlnx-tools > /run/cut-off")
    assert "ofed_uninstall.sh --force` exited" in ofed(site, "apply", True)["msg"]
    site.on("m1", "echo doca-tools > /run/cut-off")
    assert "apt-get install" in ofed(site, "apply", True)["msg"]
    fabric(site)
    assert log(site) == ["ofed_uninstall.sh --force", "openibd restart"]
    assert built(site, vendor.KERNEL) == ["mlnx-ofed-kernel/25.10"] and site.on("m1", "dpkg --audit") == ""
    assert site.on("m1", "cat /var/backups/rdma-launch-mlnx-ofed/infiniband/openib.conf") == "IPOIB_LOAD=no\n"
    assert not ofed(site, "plan")["pending"]


@pytest.mark.soak
def test_the_sites_slurm_and_mpi_outlive_mlnx_ofed(site):
    sites = ["slurm-smd=23.02.7-1", "slurm-smd-slurmd=23.02.7-1", "openmpi-bin=4.1.4-3"]
    apt_install(site, ["ofed", "site"], f"linux-headers-{vendor.KERNEL} mlnx-ofed-hpc site-tool {' '.join(sites)}")
    use_doca(site)
    before = site.packages("m1")
    from_tarball = {"kind": "mlnx_ofed", "version": "24.10-4", "tarball": "/absent.tgz"}
    message = ofed(site, "plan", True, **from_tarball)["msg"]
    assert "would remove openmpi-bin, site-tool, slurm-smd, slurm-smd-slurmd" in message
    assert "would remove other packages (site-tool)" in ofed(site, "fetch", True)["msg"]
    assert site.packages("m1") == before
    site.on("m1", "dpkg --purge site-tool")
    ofed(site, "apply")
    after = site.packages("m1").replace("\t", "=").split()
    assert {*sites, "libibmad5=2510mlnx54-1"} <= set(after) and log(site) == ["openibd restart"]
    assert not [package for package in after if "24.10" in package and package != "mlnx-tools="]


@pytest.mark.soak
def test_a_component_moves_neither_slurm_nor_the_kernel(site):
    apt_install(site, ["site"], "slurm-smd=23.02.7-1 slurm-smd-slurmd=23.02.7-1")
    site.variables["rdma_mirrors"].append({**site.variables["rdma_mirrors"][0], "url": url("site")})
    before = site.packages("m1")
    for package, harm in [("slurm-smd-sackd", "upgrade or remove Slurm"), ("needs-a-kernel", "change the kernel")]:
        assert harm in module(site, "component", True, name="test", packages=[package])["msg"]
    assert site.packages("m1") == before
    module(site, "component", name="test", packages=["slurm-smd-client"])
    assert set(site.packages("m1").splitlines()) ^ set(before.splitlines()) == {"slurm-smd-client\t23.02.7-1"}


@pytest.fixture(scope="module")
def rpms(published, signer):
    top = published / "rpms"
    vendor.rocky_rpms(top / "rocky")
    for version in ("22.05.9-1", "23.11.4-1"):
        vendor.rpm(top / "rocky", "slurm", version, Requires="libibmad.so.5()(64bit)")
        vendor.rpm(top / "rocky", "slurm-slurmd", version, Requires=f"slurm = {version}")
    vendor.rpm(top / "rocky", "needs-a-kernel", "1-1", Requires="kernel-core >= 5.14.0-503")
    vendor.rpm(top / "rocky", "needs-dkms", "1-1", Requires="dkms")
    vendor.ofed_rpms(top / "ofed", "mlnx-ofed-hpc", OFED, f"MLNX_OFED_LINUX-{OFED}", "24.10", "4.30.1-113")
    vendor.ofed_rpms(top / "doca", "doca-ofed", f"{DOCA}-019000", "OFED-internal-25.10-1.2.8", "25.10", "4.34.1-10")
    for version in (GPU, NEWER_GPU):
        vendor.gpu_rpms(top / "cuda", version)
    # A DOCA without DKMS. What NVIDIA's tool builds from it is a repository, with modules for this kernel.
    files, relations = vendor.ofed_files("OFED-internal-24.10-1.2.8"), {"Requires": "kmod-mlnx-ofa_kernel"}
    for name in ("prebuilt", "forged"):
        vendor.rpm(top / name, "doca-ofed", "2.9.3-1", files, Recommends="mlnx-fw-updater", **relations)
        vendor.rpm(top / name, "mlnx-fw-updater", "24.10-1", script=vendor.FLASH)
        vendor.rpm(top / name, "kmod-mlnx-ofa_kernel", "24.10-0")
        tool = "#!/bin/sh\necho Built single package: /tmp/doca-kernel-repo-24.10-1.rpm\n"
        vendor.rpm(top / name, "doca-extra", "1-1", {"opt/mellanox/doca/tools/doca-kernel-support": tool})
    modules = vendor.rdma_modules(vendor.RHEL_KERNEL, "updates", "24.10-1.2.8")
    vendor.rpm(top / "modules", "kmod-mlnx-ofa_kernel", "24.10-1", modules, f"depmod {vendor.RHEL_KERNEL}")
    listing = f"[doca-kernel-5.14.0]\nname=built\nbaseurl={url('rpms/modules')}\ngpgcheck=0\n"
    vendor.rpm(top / "built", "doca-kernel-repo", "24.10-1", {"etc/yum.repos.d/doca-kernel-5.14.0.repo": listing})
    for name in ("rocky", "ofed", "doca", "cuda", "prebuilt", "modules"):
        vendor.sign_rpms(top / name, signer, "D42D0685.pub")
    with contextlib.closing(vendor.Signer()) as forger:
        vendor.sign_rpms(top / "forged", forger, "D42D0685.pub", published_by=signer)


@pytest.fixture
def rocky(site, rpms):
    """Debian's own dnf, rpm and DKMS, on a host that says it is Rocky and has the CUDA repository."""
    apt_install(site, [], "rpm dnf dnf-plugins-core dkms")
    site.on("m1", "rm /etc/os-release; printf 'ID=rocky\\nVERSION_ID=9.4\\n' > /etc/os-release")
    site.on("m1", "mkdir -p /etc/dnf/vars /etc/yum.repos.d; echo 9 > /etc/dnf/vars/releasever")
    site.on("m1", "rm /etc/dnf/plugins/local.conf; echo best=1 >> /etc/dnf/dnf.conf")
    for name in ("rocky", "cuda"):
        listing = f"[{name}]\\nname={name}\\nbaseurl={url(f'rpms/{name}')}\\ngpgcheck=0\\n"
        site.on("m1", f"printf '{listing}' > /etc/yum.repos.d/{name}.repo")
    site.cards("m1", gpus=1, kernel=vendor.RHEL_KERNEL)
    site.on("m1", f"dnf -qy install kernel-core-{vendor.RHEL_KERNEL} epel-release")
    site.variables.update(rdma_mirrors=[], rdma_driver_key=url("rpms/doca/D42D0685.pub"))
    return site


def rpms_of(site):
    return sorted(line for line in site.on("m1", "rpm -qa --qf '%{NVR}\\n'").split() if "gpg-pubkey" not in line)


@pytest.mark.soak
def test_doca_and_the_gpu_driver_with_dnf(rocky):
    use_doca(rocky, "rpms/doca")
    before, newer = rpms_of(rocky), vendor.NEWER_RHEL_KERNEL.removesuffix(".x86_64")
    assert f"kernel-core {newer}" in flat(rocky.on("m1", "dnf --assumeno install dkms || true")).replace(" x86_64", "")
    assert "change the kernel (kernel-core)" in ofed(rocky, "fetch", True, extra_packages=["needs-a-kernel"])["msg"]
    rocky.cards("m1", kernel="5.14.0-284.el9.x86_64")
    assert "Rocky's vault" in ofed(rocky, "fetch", True)["msg"] and rpms_of(rocky) == before
    rocky.cards("m1", gpus=1, kernel=vendor.RHEL_KERNEL)
    assert "kernel-devel-matched-5.14.0-427" in collected(rocky)
    rocky.variables.update(gpu_driver_version=GPU, gpu_driver_repository=url("rpms/cuda"))
    fabric(rocky)
    assert fabric(rocky).changed == {}
    installed = " ".join(rpms_of(rocky))
    assert all(it in installed for it in (f"doca-ofed-{DOCA}", "mft-4.34.1-10", f"nvidia-fabricmanager-{GPU}"))
    assert newer not in installed and NEWER_GPU not in installed
    assert built(rocky, vendor.RHEL_KERNEL) == ["mlnx-ofa_kernel/25.10", f"nvidia/{GPU}"]
    assert "kernel-core" in rocky.on("m1", "cat /etc/dnf/plugins/versionlock.list")


@pytest.mark.soak
@pytest.mark.parametrize("slurm", ["", "slurm-22.05.9"])
def test_doca_replaces_mlnx_ofed_with_dnf(rocky, slurm):
    module(rocky, "component", name="test", packages=["needs-dkms"])
    old = f"--repofrompath=old,{url('rpms/ofed')} --nogpgcheck --disablerepo=cuda"
    rocky.on("m1", f"dnf -qy {old} install mlnx-ofed-hpc {slurm}")
    use_doca(rocky, "rpms/doca")
    before = rpms_of(rocky)
    ofed(rocky, "fetch")
    assert rpms_of(rocky) == before
    ofed(rocky, "apply")
    assert log(rocky) == [*([] if slurm else ["ofed_uninstall.sh --force"]), "openibd restart"]
    if slurm:
        module(rocky, "component", name="test", packages=["slurm-slurmd"])
        assert [it for it in rpms_of(rocky) if "slurm" in it] == ["slurm-22.05.9-1", "slurm-slurmd-22.05.9-1"]
    assert not [it for it in rpms_of(rocky) if re.search("24.?10|-503", it)]
    assert built(rocky, vendor.RHEL_KERNEL) == ["mlnx-ofa_kernel/25.10"]


@pytest.mark.soak
def test_an_older_doca_is_rebuilt_with_dnf(rocky):
    use_doca(rocky, "rpms/prebuilt")
    name, key = "doca-kernel-repo-24.10-1.rpm", rocky.variables["rdma_driver_key"]
    mirror = {"url": url("rpms/rocky"), "key": key, "fingerprints": rocky.variables["rdma_driver_key_fingerprints"]}
    rocky.variables.update(rdma_driver_version="2.9.3", rdma_mirrors=[mirror], rdma_only_mirrors=True)
    fetch = f"import urllib.request as r; r.urlretrieve('{url('rpms/built')}/{name}', '/tmp/{name}')"
    rocky.on("m1", f'python3 -c "{fetch}"')
    assert "GPG check FAILED" in ofed(rocky, "fetch", True, repository=url("rpms/forged"))["msg"]
    rocky.on("m1", f"touch /boot/vmlinuz-{vendor.NEWER_RHEL_KERNEL}")
    assert "but the next boot starts" in ofed(rocky, "plan", True)["msg"]
    rocky.on("m1", f"rm /boot/vmlinuz-{vendor.NEWER_RHEL_KERNEL}")
    ofed(rocky, "apply")
    assert "kmod-mlnx-ofa_kernel-24.10-1" in rpms_of(rocky) and log(rocky) == ["openibd restart"]
