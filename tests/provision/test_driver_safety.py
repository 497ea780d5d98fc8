"""What keeps an install from moving the kernel or Slurm, and a driver from leaving a node without modules."""

import os
import random
import string

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils.drivers import kernel, old_stack, secure_boot
from ansible_collections.rdma_launch.cluster.plugins.module_utils.drivers.catalogue import network_repository
from ansible_collections.rdma_launch.cluster.plugins.module_utils.operating_system import System
from ansible_collections.rdma_launch.cluster.plugins.module_utils.packages import signing_keys
from ansible_collections.rdma_launch.cluster.plugins.module_utils.packages.sources import Repository, Request, Sources
from ansible_collections.rdma_launch.cluster.plugins.module_utils.packages.transaction import Transaction, side_effects
from ansible_collections.rdma_launch.cluster.plugins.module_utils.rdma_launch.errors import LaunchError

from support.vendor import write_tree

ROCKY = System("rocky", "9.4", "5.14.0-427.el9.x86_64", "x86_64")
UBUNTU = System("ubuntu", "24.04", "6.8.0-45-generic", "x86_64")
EFI = "sys/firmware/efi/efivars"
ON = {f"{EFI}/SecureBoot-8be4": b"\x06\0\0\0\x01"}
CERTIFICATE = b"0\x82certificate" + bytes(range(20))


@pytest.fixture
def programs(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path}/bin:{os.environ['PATH']}")
    return lambda **scripts: write_tree(tmp_path / "bin", {name: f"#!/bin/sh\n{it}\n" for name, it in scripts.items()})


@pytest.mark.parametrize("seed", range(20))
def test_a_transaction_is_read_whatever_the_names(seed):
    rng = random.Random(seed)
    names = [f"p{n}" + "".join(rng.choices(string.ascii_lowercase + "-+.9", k=rng.randrange(50))) for n in range(12)]
    new, newer, gone, obsolete, skipped = names[:3], names[3:6], names[6:9], names[9], names[10:]
    wanted = Transaction(frozenset(new + newer), frozenset([*gone, obsolete]))

    def rows(names):
        wrap = "\n" + " " * 25
        return "".join(f" {it:24}{wrap if len(it) > 24 else ' '}x86_64  3:1.0-1.el9  @System  1 k\n" for it in names)

    table = f"Dependencies resolved.\n{'=' * 80}\n Package  Arch  Version  Repository  Size\n{'=' * 80}\n"
    table += f"Installing dependencies:\n{rows(new)}     replacing  {obsolete}.noarch 1-1\n"
    table += f"{rng.choice(['Upgrading', 'Downgrading'])}:\n{rows(newer)}Removing dependent packages:\n{rows(gone)}"
    table += f"Skipping packages with broken dependencies:\n{rows(skipped)}\nTransaction Summary\n"
    assert Transaction.of_dnf(table) == wanted
    lines = [f"Inst {it}{rng.choice(['', ':i386'])} [1] (2 Debian:12 [amd64]) []" for it in new + newer]
    lines += [f"{rng.choice(['Remv', 'Purg'])} {it} [1]" for it in [*gone, obsolete]] + [f"Conf {skipped[0]} (1)"]
    assert Transaction.of_apt("\n".join(rng.sample(lines, len(lines)))) == wanted


@pytest.mark.parametrize(
    ("request_", "installs", "removes", "harm"),
    [
        (Request({"dkms": None}), "kernel-core kernel-devel", "", "change the kernel (kernel-core)"),
        (Request({"dkms": None}), "kernel-devel kernel-headers kernel-mft linux-headers-amd64", "", None),
        (Request({"kernel-modules-extra": None}), "kernel-64k-core", "", "change the kernel"),
        (Request({"linux-image-amd64": None}), "linux-image-6.1.0-9-amd64", "", None),
        (Request({"slurmctld": None}), "slurmctld slurmd", "", "upgrade or remove Slurm (slurmd)"),
        (Request({"slurmctld": "24.05"}), "slurmctld slurmd", "", None),
        (Request({"chrony": None}), "chrony", "slurmd", "upgrade or remove Slurm"),
        (Request({"chrony": None}), "chrony", "timesyncd", None),
        (Request({"doca-ofed": "3"}, may_remove=["mft"]), "", "mft timesyncd", "remove other packages (timesyncd)"),
        (Request({"doca-ofed": "3"}, keep=["openmpi"]), "openmpi", "", "replace the site's own (openmpi)"),
        (Request({"doca-ofed": "3", "openmpi": None}, keep=["openmpi"]), "openmpi", "", None),
    ],
)
def test_side_effects(request_, installs, removes, harm):
    installed = dict.fromkeys(["kernel-core", "slurmd", "timesyncd", "mft", "openmpi"], "1")
    found = list(
        side_effects(Transaction(frozenset(installs.split()), frozenset(removes.split())), request_, installed)
    )
    assert [harm in it.message for it in found] == [True] if harm else not found


@pytest.mark.parametrize(
    ("system", "installed", "wanted"),
    [
        (ROCKY, [], ["kernel-devel-5.14.0-427.el9.x86_64", "kernel-devel-matched-5.14.0-427.el9.x86_64"]),
        (ROCKY, ["kernel-devel-matched"], ["kernel-devel-5.14.0-427.el9.x86_64"]),
        (
            System("rocky", "9.4", "5.14.0-427.el9.aarch64+64k", "aarch64"),
            ["kernel-64k-devel-5.14.0-427.el9.aarch64"],
            ["kernel-64k-devel-matched-5.14.0-427.el9.aarch64"],
        ),
        (UBUNTU, ["linux-headers-6.8.0-45-generic"], ["make"]),
    ],
)
def test_dkms_gets_the_packages_of_this_very_kernel(monkeypatch, system, installed, wanted):
    monkeypatch.setattr(kernel, "next_kernel", lambda running: running)
    assert kernel.build_packages(system, dict.fromkeys(installed, "1"), True) == wanted


@pytest.mark.parametrize("seed", range(30))
def test_the_next_kernel_is_grubs_default(tmp_path, seed):
    rng = random.Random(seed)
    releases = [f"6.8.0-{number}-generic" for number in sorted(rng.sample(range(1, 200), 4), reverse=True)]
    index = rng.randrange(4)
    chosen = releases[index]
    default, wanted = rng.choice(
        [
            (f"1>{index}", chosen),
            (f"Advanced options>Linux {chosen}", chosen),
            (f"advanced>id-{chosen}", chosen),
            ("0", releases[0]),
            ("an entry that is gone", releases[0]),
        ]
    )
    setting, saved = rng.choice(
        [(default, "next_entry="), ("${saved_entry}", f"saved_entry={default}"), ("1>3", f"next_entry={default}")]
    )
    menu = f'if x; then\n   set default="${{next_entry}}"\nelse\n   set default="{setting}"\nfi\n'
    menu += f"menuentry 'Linux' 'simple' {{\n\tlinux /boot/vmlinuz-{releases[0]} ro\n}}\n"
    menu += "submenu 'Advanced options' $menuentry_id_option 'advanced' {\n"
    menu += "".join(f"\tmenuentry 'Linux {it}' 'id-{it}' {{\n\t\tlinux\t/vmlinuz-{it} ro\n\t}}\n" for it in releases)
    write_tree(tmp_path, {"grub/grub.cfg": menu, "grub/grubenv": f"# GRUB\n{saved}\n####"})
    write_tree(tmp_path, {f"vmlinuz-{it}": "" for it in releases})
    assert kernel.next_kernel(rng.choice(releases), tmp_path) == wanted


def test_the_next_kernel_without_grubs_menu(tmp_path, programs):
    assert kernel.next_kernel("5.14.0-70", tmp_path) == "5.14.0-70"
    write_tree(tmp_path, dict.fromkeys(["vmlinuz-5.14.0-70", "vmlinuz-5.14.0-427", "vmlinuz-0-rescue-9"], ""))
    assert kernel.next_kernel("5.14.0-70", tmp_path) == "5.14.0-427"
    assert kernel.next_kernel("5.14.0-netboot", tmp_path) == "5.14.0-netboot"
    programs(grubby="echo /boot/vmlinuz-5.14.0-70")
    assert kernel.next_kernel("5.14.0-427", tmp_path) == "5.14.0-70"


@pytest.mark.parametrize(
    ("path", "version", "fault"),
    [
        ("updates/dkms", "25.10-1.2.8", None),
        ("weak-updates/mlnx-ofa_kernel", "25.10-1.2.8", None),
        ("kernel/drivers/net", "25.10", "its mlx5_core was not built"),
        ("updates/dkms", "24.10-3.2.5", "is of version 24.10-3.2.5, not 25.10"),
    ],
)
def test_only_the_new_drivers_own_module_counts(tmp_path, monkeypatch, programs, path, version, fault):
    monkeypatch.setattr(kernel, "DKMS", tmp_path)
    monkeypatch.setattr(kernel, "enforces_signatures", lambda: False)
    programs(modinfo=f'echo "filename:   /lib/modules/$2/{path}/$3.ko.zst"; echo "version:   {version}"')
    if fault:
        with pytest.raises(LaunchError, match=fault):
            kernel.require_modules(kernel.OFED_MODULES, "25.10", ["6.8.0"])
    else:
        kernel.require_modules(kernel.OFED_MODULES, "25.10", ["6.8.0"])


def test_a_reboot_may_not_cost_the_node_a_module_of_the_sites(monkeypatch, programs):
    monkeypatch.setattr(kernel, "next_kernel", lambda running: "6.8.0-50-generic")
    status = "".join(f"{name}/1, {UBUNTU.kernel}, x86_64: installed\\n" for name in ("lustre", "iser", "nvidia"))
    programs(modinfo="exit 1", dkms=f"printf '{status}nvidia/1, 6.8.0-50-generic, x86_64: installed\\n'")
    with pytest.raises(LaunchError, match="which lacks lustre, so"):
        kernel.require_safe_reboot(UBUNTU, kernel.OFED_MODULES)


@pytest.mark.parametrize(
    ("system", "signer", "files", "refusal"),
    [
        (ROCKY, "nobody", {}, None),
        (ROCKY, "nobody", {f"{EFI}/SecureBoot-8be4": b"\x06\0\0\0\0"}, None),
        (ROCKY, "nobody", {**ON, f"{EFI}/MokSBStateRT-605d": b"\x06\0\0\0\x01"}, None),
        (ROCKY, "nobody", {"sys/kernel/security/lockdown": "[none] integrity confidentiality"}, None),
        (ROCKY, "nobody", {"sys/kernel/security/lockdown": "none [integrity] confidentiality"}, "unsigned"),
        (ROCKY, "nobody", {"sys/module/module/parameters/sig_enforce": "Y\n"}, "unsigned"),
        (ROCKY, "nvidia", ON, "NVIDIA's certificate is not enrolled"),
        (ROCKY, "nvidia", {**ON, f"{EFI}/db-d719": b"Mellanox Technologies signing key"}, None),
        (ROCKY, "dkms", {**ON, f"{EFI}/MokListRT-605d": b"another"}, "mok.pub, is not enrolled"),
        (ROCKY, "dkms", {**ON, "sys/firmware/efi/mok-variables/MokListRT": b"list" + CERTIFICATE}, None),
        (ROCKY, "dkms", {**ON, "proc/keys": f"1 I-- asymmetri Site: {bytes(range(20)).hex()}: X509.rsa 1 []"}, None),
        (UBUNTU, "dkms", {**ON, f"{EFI}/MokListRT-605d": CERTIFICATE}, "MOK.der, does not exist"),
        (ROCKY, "dkms", {**ON, "etc/dkms/framework.conf": '# mok_certificate=/a\nmok_certificate="/b"'}, " /b, does"),
    ],
)
def test_secure_boot(tmp_path, system, signer, files, refusal):
    write_tree(tmp_path, {"var/lib/dkms/mok.pub": CERTIFICATE, **files})
    if refusal:
        with pytest.raises(LaunchError, match=refusal):
            secure_boot.require_trusted_signer("DOCA", signer, system, tmp_path)
    else:
        secure_boot.require_trusted_signer("DOCA", signer, system, tmp_path)


def test_a_package_in_doubt_is_the_sites(programs):
    nvidias = {"libibmad5": "2307mlnx47-1.2310119", "ucx": "1.16.0-1.2310119", "kernel-mft-dkms": "4.26.1.3-1"}
    sites = {"openmpi-bin": "4.1.4-3", "lustre-client": "2.15.4-1.mlnx", "slurm": "23.11.4-1"}
    programs(ofed_info="echo ii libibmad5:amd64; echo ii ucx; echo ii openmpi-bin")
    assert old_stack.nvidias_packages({**nvidias, **sites}) == sorted(nvidias)
    assert old_stack.sites_mpi({**sites, "openmpi": "4.1.7a1-1.2310055"}) == ["openmpi-bin"]


def test_mlnx_ofed_stays_while_a_job_runs(monkeypatch):
    monkeypatch.setattr(old_stack, "steps_run_here", lambda: True)
    with pytest.raises(LaunchError, match="jobs still run here"):
        old_stack.MlnxOfed(None).remove(["mft"])


def test_an_uninstaller_without_a_dry_run_is_not_tried(tmp_path, monkeypatch, programs):
    programs(uninstall=f"touch {tmp_path}/ran; echo rpm -e mft")
    monkeypatch.setattr(old_stack, "_UNINSTALLER", tmp_path / "bin/uninstall")
    assert not old_stack.MlnxOfed(None)._uninstaller_keeps_to(["mft"]) and not (tmp_path / "ran").exists()


def test_where_nvidias_keys_come_from():
    assert "/doca/public_keys/" in network_repository("doca", "3.1.0", UBUNTU, None).key
    mirror = network_repository("doca", "3.1.0", UBUNTU, "http://mirror/doca/")
    assert mirror.key == "http://mirror/doca/doca_keyring.gpg" and "/public_keys/" in mirror.more_keys[0]
    assert network_repository("mlnx_ofed", "24.10-3.2.5.0", ROCKY, None).key.endswith("-SHA256")
    assert network_repository("doca", "2.9.3", ROCKY, None).more_keys[0].endswith("-SHA256")


def test_a_key_that_is_not_in_its_first_place(tmp_path):
    key = b"\x98\x04\x04key"
    (fingerprint,) = signing_keys.split_keys(key)
    (tmp_path / "key").write_bytes(key)
    repository = Repository("", (tmp_path / "gone").as_uri(), [fingerprint], more_keys=[(tmp_path / "key").as_uri()])
    signing_keys.write_key(repository, Sources(), tmp_path / "out")
    assert list(signing_keys.split_keys((tmp_path / "out").read_bytes())) == [fingerprint]
    with pytest.raises(LaunchError, match=r"cannot download \S+/gone"):
        signing_keys.write_key(repository, Sources(only_mirrors=True), tmp_path / "out")
