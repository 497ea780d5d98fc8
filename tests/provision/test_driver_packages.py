"""Which packages, modules and units each system gets."""

import os

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils import services
from ansible_collections.rdma_launch.cluster.plugins.module_utils.drivers import gpu, ofed
from ansible_collections.rdma_launch.cluster.plugins.module_utils.drivers.catalogue import needs_rebuild
from ansible_collections.rdma_launch.cluster.plugins.module_utils.operating_system import System

from support.sysfs import Tree

ROCKY = System("rocky", "9.4", "5.14.0-427.el9.x86_64", "x86_64")
UBUNTU = System("ubuntu", "24.04", "6.8.0-45-generic", "x86_64")
SYSTEMCTL = """#!/bin/sh
case "$*" in
is-enabled*) exit {is_enabled} ;;
show*{unit}) printf 'LoadState=loaded\\nActiveState=active\\nUnitFileState={state}\\n' ;;
show*) printf 'LoadState=not-found\\nActiveState=inactive\\nUnitFileState=\\n' ;;
esac
"""


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")


@pytest.mark.parametrize(
    ("kind", "version", "system", "rebuilt"),
    [
        ("doca", "2.9.3", ROCKY, True),
        ("doca", "3.2.0", ROCKY, False),
        ("mlnx_ofed", "24.10-3.2.5.0", ROCKY, True),
        ("doca", "2.9.3", UBUNTU, False),
    ],
)
def test_modules_are_rebuilt_only_where_dkms_does_not(kind, version, system, rebuilt):
    assert needs_rebuild(kind, version, system) == rebuilt


def test_a_tarball_on_rocky_gets_what_its_rebuild_needs(monkeypatch):
    monkeypatch.setattr(System, "here", lambda: ROCKY)
    params = {"kind": "mlnx_ofed", "version": "24.10", "rebuild": None, "tarball": "a.tgz", "extra_packages": []}
    params.update(package=None, installer_options=[])
    wanted = {"autoconf", "automake", "libtool", "patch", "gcc-gfortran", "kernel-devel-5.14.0-427.el9.x86_64"}
    assert wanted <= set(ofed.Ofed(params, None)._request({}).packages)


@pytest.mark.parametrize(("product", "bridge"), [(b"SMDL=SW_MNG", True), (b"MODL=CX755106A", False)])
def test_nvswitches_are_found_behind_a_connectx(tree, product, bridge):
    card = tree.pci(0)
    tree.write(f"{card}/vendor", "0x15b3")
    tree.write(f"{card}/class", "0x020700")
    (tree.root / card / "vpd").write_bytes(b"\x82\x10\x00ConnectX-7\x90\xff\x00VA\x40MLX:MN=MLNX:" + product + b"\x78")
    assert gpu.has_nvswitch(tree.root) == gpu.has_nvswitch_bridge(tree.root) == bridge


@pytest.mark.parametrize("bridge", [True, False])
def test_fabric_manager_gets_nvlsm_only_with_a_bridge(monkeypatch, bridge):
    monkeypatch.setattr(System, "here", lambda: UBUNTU)
    monkeypatch.setattr(gpu, "has_nvswitch_bridge", lambda: bridge)
    params = dict.fromkeys(["repository", "key", "fingerprints"])
    params.update(version="580.95.05", modules="open", fabric_manager=True, extra_packages=[])
    packages = gpu.GpuDriver(params, None).request({}).packages
    assert (packages["nvidia-fabricmanager"], "nvlsm" in packages) == ("580.95.05", bridge)


@pytest.mark.parametrize("name", ["nvidia", "nvidia-open"])
def test_the_gpu_drivers_name_in_dkms(tree, name):
    for module in (f"{name}/570.124.06", "nvidia-fs/2.24.3", "nvidia/550.54.15"):
        tree.write(f"var/lib/dkms/{module}/source")
    assert gpu.dkms_module("570.124.06", tree.root) == f"{name}/570.124.06"


@pytest.mark.parametrize(
    ("unit", "state", "is_enabled", "changes"),
    [
        ("opensmd", "generated", 1, ["opensmd at boot"]),
        ("opensmd", "generated", 0, []),
        ("opensm", "disabled", 1, ["opensm at boot"]),
    ],
)
def test_nvidias_subnet_manager_starts_at_boot(tmp_path, monkeypatch, unit, state, is_enabled, changes):
    (tmp_path / "systemctl").write_text(SYSTEMCTL.format(unit=unit, state=state, is_enabled=is_enabled))
    (tmp_path / "systemctl").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    spec = {"name": "opensmd", "or_else": "opensm", "state": "started", "on_change": "restart", "when": True}
    assert [change.what for change in services.service_changes([spec], False)] == changes
