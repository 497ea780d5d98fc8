import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdma_launch.fabric.adapters import parse_rate
from rdma_launch.fabric.assess import assess
from rdma_launch.fabric.choices import Wishes
from rdma_launch.fabric.node import read_node
from rdma_launch.site_file import Site
from support.sysfs import CX6, roce_gids

VERBS = {
    "NCCL_IB_DISABLE": "0",
    "NCCL_IB_HCA": "=mlx5_0:1",
    "NCCL_IB_TIMEOUT": "22",
    "NCCL_IB_RETRY_CNT": "7",
    "NCCL_MIN_NCHANNELS": "4",
}
TCP = {"NCCL_IB_DISABLE": "1", "NCCL_NET": "Socket"}


def test_infiniband(tree):
    tree.hca("mlx5_0")
    tree.site(dscp=26)
    assert tree.probe().env == VERBS


@pytest.mark.parametrize(("dscp", "traffic_class"), [(26, "106"), (0, "2"), (40, "162")])
def test_roce_takes_its_traffic_class_from_the_site(tree, dscp, traffic_class):
    tree.hca("mlx5_0", layer="Ethernet", gids=roce_gids(1))
    assert "NCCL_IB_TC" not in tree.probe().env
    tree.site(fabric="roce", dscp=dscp)
    assert tree.probe().env == {**VERBS, "NCCL_IB_QPS_PER_CONNECTION": "4", "NCCL_IB_TC": traffic_class}


@pytest.mark.parametrize(("nccl", "index"), [("2.20.5", "3"), ("2.21.5", None), ("2.9.9", "3"), (None, None)])
def test_a_gid_index_only_for_an_nccl_that_needs_one(tree, nccl, index):
    tree.hca("mlx5_0", layer="Ethernet", gids=roce_gids(1))
    if nccl:
        tree.write(f"usr/lib64/libnccl.so.{nccl}")
    assert tree.probe().env.get("NCCL_IB_GID_INDEX") == index


def test_rails_that_disagree_on_the_gid_index_are_an_error_for_old_nccl(tree):
    tree.hca("mlx5_0", layer="Ethernet", gids=roce_gids(1))
    tree.hca("mlx5_1", layer="Ethernet", gids=roce_gids(2, first=2))
    report = tree.probe("--nccl-version", "2.19")
    assert "NCCL_IB_GID_INDEX" not in report.env
    assert [fault[:2] for fault in report.faults] == [("wrong-gid-index", "error")]
    assert tree.probe("--nccl-version", "2.28").faults == []


def test_rails_with_ipv6_alone_name_their_family(tree):
    link_local, ipv6 = roce_gids(1)[:2], [("2001:0db8:0000:0000:0000:0000:0000:0001", "RoCE v2")]
    tree.hca("mlx5_0", layer="Ethernet", gids=link_local + ipv6)
    assert tree.probe().env["NCCL_IB_ADDR_FAMILY"] == "AF_INET6"
    tree.gids("mlx5_0", roce_gids(1) + ipv6)
    assert "NCCL_IB_ADDR_FAMILY" not in tree.probe().env


@pytest.mark.parametrize(("index", "limit"), [("1", "link-local"), ("2", "RoCE v1"), ("3", None), ("-1", None)])
def test_a_gid_index_that_crosses_no_router(tree, index, limit):
    tree.hca("mlx5_0", layer="Ethernet", gids=roce_gids(1))
    report = tree.probe(env={"NCCL_IB_GID_INDEX": index})
    assert report.faults == ([("gid-index-not-routable", "warning", "mlx5_0")] if limit else [])
    assert not limit or limit in report["findings"][-1]["message"]


def card_of(tree, name, driver, **keys):
    device = tree.pci(0)
    tree.link(f"{device}/driver", f"sys/bus/pci/drivers/{driver}")
    tree.hca(name, pci=device, **keys)


@pytest.mark.parametrize(
    ("driver", "nccl", "env", "cure"),
    [
        *(("bnxt_en", nccl, {}, "2") for nccl in ("2.28.7", "2.28.9", None)),
        ("bnxt_en", "2.29.2", {}, None),
        ("mlx5_core", "2.28.9", {}, None),
        ("mlx4_core", "2.28.9", {"NCCL_NET": "ib", "NCCL_GIN_TYPE": "-1"}, "2"),
        # Where a plug-in does not load, NCCL goes on to its own transport.
        ("ionic", "2.28.9", {"NCCL_NET_PLUGIN": "ofi"}, "2"),
        ("ionic", "2.28.9", {"NCCL_NET": "Libfabric"}, None),
        ("ionic", "2.28.9", {"NCCL_NET": "Socket"}, None),
        ("ionic", "2.28.9", {"NCCL_IB_DISABLE": "1"}, None),
        ("ionic", "2.28.9", {"NCCL_GIN_TYPE": "0"}, None),
    ],
)
def test_the_cure_for_nccls_crash_is_given_only_where_it_can_strike(tree, driver, nccl, env, cure):
    card_of(tree, "ibp1s0", driver)
    assert tree.probe(*(["--nccl-version", nccl] if nccl else []), env=env).env.get("NCCL_GIN_TYPE") == cure


def test_only_the_cards_that_nccl_takes_count_against_its_crash(tree):
    card_of(tree, "ibp1s0", "hfi1")
    card_of(tree, "ibp2s0", "mlx5_core", rate=25, model=CX6)
    assert tree.probe().env["NCCL_GIN_TYPE"] == "2"
    assert "NCCL_GIN_TYPE" not in tree.probe(env={"NCCL_IB_HCA": "ibp1s0,ibp2s0"}).env
    assert "NCCL_GIN_TYPE" not in assess(read_node(tree.root, {}), Site(), Wishes(tcp_because="asked")).env


def test_a_roce_port_with_no_address(tree):
    tree.hca("mlx5_0", layer="Ethernet", gids=roce_gids(1)[:2])
    assert tree.probe().faults == [("gid-not-routable", "warning", "mlx5_0")]


def test_a_bond_is_one_rail_and_its_members_are_no_interface(tree):
    tree.hca("mlx5_bond_0", rate=200, layer="Ethernet", gids=roce_gids(1))
    tree.interface("bond0")
    tree.write("sys/class/net/bonding_masters", "bond0")
    for member in ("ens1f0", "ens1f1"):
        tree.interface(member, speed=100000)
        tree.link(f"sys/class/net/{member}/master", "sys/class/net/bond0")
    report = tree.probe()
    assert (report.hcas, report.env["GLOO_SOCKET_IFNAME"]) == (["mlx5_bond_0"], "bond0")


@pytest.mark.parametrize(
    ("files", "gpudirect"),
    [
        ({"sys/module/nvidia_peermem/version": "550"}, True),
        ({"proc/driver/nvidia/version": "UNIX Open Kernel Module", "proc/sys/kernel/osrelease": "5.15.0-1"}, True),
        ({"proc/driver/nvidia/version": "UNIX Open Kernel Module", "proc/sys/kernel/osrelease": "5.4.0"}, False),
        ({"proc/driver/nvidia/version": "UNIX x86_64 Kernel Module", "proc/sys/kernel/osrelease": "6.8.0"}, False),
    ],
)
def test_gdr_read_only_with_gpudirect(tree, files, gpudirect):
    tree.gpu(0)
    tree.hca("mlx5_0")
    for path, text in files.items():
        tree.write(path, text)
    report = tree.probe()
    assert report.env.get("NCCL_NET_GDR_READ") == ("1" if gpudirect else None)
    assert ("gpudirect-disabled" in report.ids) != gpudirect


@pytest.mark.parametrize("name", ["efa_0", "rdmap16s27", "renamed0"])
def test_efa_gets_its_own_settings(tree, name):
    device = tree.pci(0)
    tree.hca(name, layer="Unknown", model=None, pci=device)
    if name == "renamed0":
        tree.write(f"{device}/vendor", "0x1d0f")
    report = tree.probe()
    assert (report["fabric"], report.env, report.faults) == ("efa", {"FI_PROVIDER": "efa"}, [])


def test_slingshot_is_left_alone(tree):
    tree.write("sys/class/cxi/cxi0/dev")
    report = tree.probe()
    assert (report["fabric"], report.env, report.faults) == ("slingshot", {}, [])


@pytest.mark.parametrize(
    "named", [{"NCCL_NET": "AWS Libfabric"}, {"NCCL_NET_PLUGIN": "ofi"}, {"NCCL_FASTRAK_IFNAME": "eth1"}]
)
def test_a_named_plugin_is_left_alone(tree, named):
    assert assess(read_node(tree.root, {}), Site(), Wishes(env=named)).env == named
    assert tree.probe(env=named).env == {}


@pytest.mark.parametrize("named", [{"NCCL_NET": "IB"}, {"NCCL_NET_PLUGIN": "none"}, {"NCCL_NET_PLUGIN": "spcx"}])
def test_naming_verbs_is_not_naming_another_fabric(tree, named):
    tree.hca("mlx5_0")
    assert tree.probe(env=named).env == VERBS


def test_nothing(tree):
    report = tree.probe()
    assert report.env == TCP
    assert [fault[:2] for fault in report.faults] == [("no-rdma", "warning")]
    assert tree.invoke("--strict").exit_code == 0
    tree.site(fabric="roce")
    assert tree.invoke("--strict").exit_code == 1


def test_ports_that_cannot_be_opened_are_not_usable(tree):
    tree.hca("mlx5_0")
    (tree.root / "dev").mkdir()
    (tree.root / "dev/null").symlink_to("/dev/null")
    assert (tree.probe().env, tree.probe().ids) == (TCP, ["verbs-devices-missing", "no-rdma"])
    tree.write("dev/infiniband/uverbs0")
    assert tree.probe().env == VERBS


@pytest.mark.parametrize(("hard", "ids"), [("8388608", ["memlock-limit"]), ("unlimited", [])])
def test_only_the_hard_memlock_limit_matters(tree, hard, ids):
    tree.hca("mlx5_0")
    tree.write("proc/self/limits", f"Max locked memory         65536      {hard}      bytes")
    assert tree.probe().ids == ids


def test_the_socket_interface_is_never_a_container_bridge(tree):
    for name in ("lo", "br-0123456789ab", "virbr0", "veth12"):
        tree.interface(name, speed=400000)
    tree.interface("docker0", default=True)
    tree.interface("eth0", state="down")
    assert "NCCL_SOCKET_IFNAME" not in tree.probe().env
    tree.interface("eth1", speed=1000)
    tree.interface("eth2", speed=25000)
    assert tree.probe().env == {**TCP, "NCCL_SOCKET_IFNAME": "=eth2", "GLOO_SOCKET_IFNAME": "eth2"}
    tree.interface("eth1", default=True)
    assert tree.probe().env["GLOO_SOCKET_IFNAME"] == "eth1"
    tree.site(interface="eth2")
    assert tree.probe().env["GLOO_SOCKET_IFNAME"] == "eth2"


def test_derived_then_site_then_job(tree):
    tree.hca("mlx5_0")
    site = Site(env={"NCCL_IB_TIMEOUT": "20", "NCCL_MIN_NCHANNELS": "8"})
    wishes = Wishes(env={"NCCL_MIN_NCHANNELS": "16", "HF_TOKEN": "secret"}, inherited={"NCCL_IB_HCA": "stale"})
    found = assess(read_node(tree.root, {}), site, wishes)
    assert found.env == {**VERBS, "NCCL_IB_TIMEOUT": "20", "NCCL_MIN_NCHANNELS": "16"}
    assert [setting.source for setting in found.settings.values()] == ["derived", "derived", "site", "derived", "job"]
    assert [finding.id for finding in found.findings] == ["inherited-replaced"]


def test_a_stale_socket_setting_in_the_shell_is_a_finding(tree):
    tree.hca("mlx5_0")
    assert tree.probe(env={"NCCL_NET": "Socket"}).ids == ["socket-fallback"]


def test_the_text_form_gives_every_value_a_reason_and_save_keeps_the_facts(tree, tmp_path):
    tree.hca("mlx5_0")
    lines = tree.invoke("--save", str(tmp_path / "saved.json")).stdout.splitlines()
    saved = json.loads((tmp_path / "saved.json").read_text())
    assert saved["facts"]["ports"][0]["rate_gbps"] == 400
    for name, value in VERBS.items():
        assert lines[lines.index(f"{name}={value}") + 1].strip() == saved["settings"][name]["reason"] != ""


@given(st.integers(1, 3200), st.sampled_from([1, 2, 4, 8, 12]), st.text())
def test_rates(gbps, lanes, other):
    assert parse_rate(f"{gbps}.5 Gb/sec ({lanes}X SDR)") == (gbps + 0.5, lanes)
    assert parse_rate(f"x{other}") == (None, None)


@settings(max_examples=40)
@given(st.data())
def test_missing_or_garbled_files_are_unknowns(tree, data):
    shutil.rmtree(tree.root)
    tree.gpu(0)
    tree.hca("mlx5_0", layer="Ethernet", pci=tree.pci(0), gids=roce_gids(1))
    tree.hca("mlx5_1", layer="Ethernet", gids=roce_gids(2))
    tree.interface("eth0", speed=1000, default=True)
    files = sorted(path for path in tree.root.rglob("*") if path.is_file())
    for index in data.draw(st.sets(st.integers(0, len(files) - 1))):
        content = data.draw(st.none() | st.binary(max_size=20))
        files[index].unlink(missing_ok=True) if content is None else files[index].write_bytes(content)
    report = tree.probe("--nccl-version", "2.18")
    assert report.env["NCCL_IB_DISABLE"] == ("0" if report["rails"] else "1")
