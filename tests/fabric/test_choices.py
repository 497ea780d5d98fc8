"""What a site or a user chose for NCCL stands, or is replaced with a finding that says so."""

import os
import pwd
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.fabric.assess import assess
from rdma_launch.fabric.facts import Gid, Gpu, Interface, NodeFacts, PciPlace, Port
from rdma_launch.fabric.node import read_node
from rdma_launch.nccl import OUTER_NAMES_VARIABLE, logging_findings, logging_settings, read_wishes, shows_network
from rdma_launch.site_file import Site
from support.launcher import python
from support.sysfs import CX6, roce_gids

NOWHERE = Path("/nonexistent")


@pytest.fixture
def node(tree):
    """Two rails, a slower storage card of the same link layer, and one of the other."""
    tree.hca("mlx5_0")
    tree.hca("mlx5_1")
    tree.hca("mlx5_10", rate=100, model=CX6)
    tree.hca("mlx5_11", rate=25, model=CX6, layer="Ethernet", gids=roce_gids(1))
    tree.interface("eth0", default=True)
    tree.interface("ib0")
    return tree


def replaced(report):
    return [(it["severity"], it["message"]) for it in report["findings"] if it["id"] == "inherited-replaced"]


@pytest.mark.parametrize(
    "setting",
    [
        *("NCCL_IB_TIMEOUT=19", "NCCL_IB_RETRY_CNT=5", "NCCL_MIN_NCHANNELS=2", "NCCL_IB_DISABLE=1"),
        *("NCCL_IB_HCA==mlx5_0,mlx5_1", "NCCL_IB_HCA=^mlx5_10,mlx5_11", "NCCL_SOCKET_IFNAME=ib"),
    ],
)
@pytest.mark.parametrize("place", ["shell", "etc", "home", "named"])
def test_a_sound_choice_stands_wherever_it_was_made(node, setting, place):
    name, value = setting.split("=", 1)
    env = {"shell": {name: value}, "named": {"NCCL_CONF_FILE": str(node.root / "own.conf")}}.get(place, {})
    home = pwd.getpwuid(os.getuid()).pw_dir.lstrip("/")
    if file := {"etc": "etc/nccl.conf", "home": os.path.join(home, ".nccl.conf"), "named": "own.conf"}.get(place):
        node.write(file, setting)
    report = node.probe(env={**env, "HOME": "/moved"})
    assert (report.env[name], report["settings"][name]["source"], replaced(report)) == (value, "inherited", [])
    assert (file or "the shell") in report["settings"][name]["reason"]


@pytest.mark.parametrize(
    ("value", "site", "rails", "objection"),
    [
        ("=mlx5_1", {}, "mlx5_1", None),
        ("=mlx5_0,mlx5_10", {}, "mlx5_0 mlx5_10", None),
        ("=mlx5_11", {}, "mlx5_11", None),
        ("=mlx5_1", {"hcas": ["mlx5_0", "mlx5_1"]}, "mlx5_1", None),
        ("stale", {}, "mlx5_0 mlx5_1", "matches no active port"),
        ("mlx5", {}, "mlx5_0 mlx5_1", "takes mlx5_10:1, mlx5_11:1"),
        ("mlx5_1", {}, "mlx5_1", "takes mlx5_10:1, mlx5_11:1"),
        ("^mlx5_0", {}, "mlx5_1", "takes mlx5_10:1, mlx5_11:1"),
        ("=mlx5_0,mlx5_11", {}, "mlx5_0", "takes mlx5_11:1"),
        ("=mlx5_10", {"hcas": ["mlx5_0"]}, "mlx5_0", "takes mlx5_10:1"),
        ("=mlx5_11", {"fabric": "infiniband"}, "mlx5_0 mlx5_1", "takes mlx5_11:1"),
        ("mlx5_0, mlx5_1", {}, "mlx5_0 mlx5_1", "for part of a name"),
    ],
)
def test_a_choice_of_cards_is_kept_as_far_as_it_can_work(node, value, site, rails, objection):
    node.site(**site)
    node.write("etc/nccl.conf", f"NCCL_IB_HCA={value}")
    report = node.probe()
    assert report["rails"] == [f"{name}:1" for name in rails.split()]
    assert sorted([*report["rails"], *report["left_out"]]) == ["mlx5_0:1", "mlx5_10:1", "mlx5_11:1", "mlx5_1:1"]
    assert ("rails-unused" in report.ids) == (not set(site.get("hcas", ["mlx5_0", "mlx5_1"])) <= set(rails.split()))
    if objection:
        ((severity, message),) = replaced(report)
        assert report.hcas == rails.split() and severity == "warning"
        assert objection in message and f"NCCL_IB_HCA={value} from {node.root}/etc/nccl.conf" in message
    else:
        assert (report.env["NCCL_IB_HCA"], replaced(report)) == (value, [])


def test_a_sites_list_of_all_rails_suits_a_job_on_part_of_the_node(tree):
    for switch in (0, 1):
        tree.gpu(switch)
        tree.hca(f"mlx5_{switch}", pci=tree.pci(switch))
    assert tree.probe(env={"CUDA_VISIBLE_DEVICES": "0"}).hcas == ["mlx5_0"]
    report = tree.probe(env={"CUDA_VISIBLE_DEVICES": "0", "NCCL_IB_HCA": "mlx5"})
    assert (report.env["NCCL_IB_HCA"], replaced(report)) == ("mlx5", [])


@pytest.mark.parametrize(
    ("setting", "site", "becomes", "severity", "words"),
    [
        ("NCCL_IB_TIMEOUT=100", {}, "22", "warning", "outside 0 to 31"),
        ("NCCL_IB_TIMEOUT=19", {"env": {"NCCL_IB_TIMEOUT": "20"}}, "20", "warning", "the site file"),
        ("NCCL_IB_TC=160", {"dscp": 26, "hcas": ["mlx5_11"]}, "106", "warning", "DSCP 26"),
        ("NCCL_SOCKET_IFNAME=bond", {}, "=eth0", "warning", "names no interface here"),
        ("NCCL_SOCKET_IFNAME=^eth", {"interface": "eth0"}, "=eth0", "warning", "the site file's interface"),
        ("NCCL_SOCKET_IFNAME=^lo,docker", {}, "=eth0", "info", "that it allows"),
        ("GLOO_SOCKET_IFNAME=ib0,ib1", {}, "eth0", "warning", "names no interface here"),
        ("NCCL_NET=IB", {"rdma": "off"}, "Socket", "info", "turned RDMA off"),
    ],
)
def test_what_cannot_stand_is_replaced_with_the_reason(node, setting, site, becomes, severity, words):
    name, value = setting.split("=", 1)
    node.site(**site)
    report = node.probe(env={name: value})
    (finding,) = replaced(report)
    assert (report.env[name], finding[0]) == (becomes, severity) and words in finding[1] and setting in finding[1]


def test_an_images_variables_give_way_and_the_nodes_stand(node):
    inside = {"NCCL_IB_HCA": "=mlx5_0", "NCCL_IB_DISABLE": "1", "NCCL_IB_TIMEOUT": "19"}
    report = node.probe(env={**inside, OUTER_NAMES_VARIABLE: "NCCL_IB_TIMEOUT"})
    assert (report.hcas, report.env["NCCL_IB_DISABLE"], report.env["NCCL_IB_TIMEOUT"]) == (
        ["mlx5_0", "mlx5_1"],
        "0",
        "19",
    )
    assert ["from the image" in message for _, message in replaced(report)] == [True, True]


@pytest.mark.parametrize(("mounted", "rails"), [("/home", ["mlx5_0", "mlx5_1"]), ("/etc/nccl.conf", ["mlx5_0"])])
def test_in_a_container_nccls_file_is_the_images_unless_it_is_mounted(node, mounted, rails):
    node.write("etc/nccl.conf", "NCCL_IB_HCA==mlx5_0")
    node.write("proc/self/mounts", f"overlay / overlay ro 0 0\n/dev/sda {mounted} ext4 rw 0 0")
    report = node.probe(env={OUTER_NAMES_VARIABLE: ""})
    assert (report.hcas, len(replaced(report))) == (rails, len(rails) - 1)


@pytest.mark.parametrize(
    ("setting", "minimum"),
    [
        *((f"NCCL_MAX_{what}=2", None) for what in ("NCHANNELS", "NRINGS", "CTAS")),
        *((f"NCCL_MIN_{what}=1", None) for what in ("NRINGS", "CTAS")),
        ("NCCL_MAX_NCHANNELS=4", "4"),
    ],
)
def test_our_minimum_of_channels_never_beats_a_choice(node, setting, minimum):
    env = dict([setting.split("=")])
    facts = read_node(node.root, {})
    wishes = read_wishes({}, root=NOWHERE)
    for site, job, shell in [(env, {}, {}), ({}, env, {}), ({}, {}, env)]:
        found = assess(facts, Site(env=site), replace(wishes, env=job, inherited=shell))
        assert found.env.get("NCCL_MIN_NCHANNELS") == minimum


def test_a_file_that_the_job_names_is_read_from_the_jobs_folder(tmp_path):
    (tmp_path / "own.conf").write_text("NCCL_IB_SL=3\n")
    (tmp_path / ".nccl.conf").write_text("NCCL_IB_TC=1\n")
    wishes = read_wishes({"HOME": str(tmp_path)}, {"NCCL_CONF_FILE": "own.conf"}, str(tmp_path))
    assert (wishes.inherited.get("NCCL_IB_SL"), wishes.inherited.get("NCCL_IB_TC")) == ("3", None)


IPV6_ONLY = (Gid(1, "2001:0db8:0000:0000:0000:0000:0000:0001", True, None),)
NODES = [
    NodeFacts(
        [Port(name, 1, kind, "ACTIVE", gids=IPV6_ONLY, mlx5=False) for name in ("card0", "card1") if kind],
        [Gpu("0000:01:00.0", PciPlace())],
        [Interface("eth0", up=True, default_route=True), Interface("ib0", up=True)],
        gpudirect="DMA-BUF",
        nccl_version=(2, 20, 5),
    )
    for kind in ("infiniband", "roce", "efa", None)
]
SITES = [Site(dscp=26), Site(dscp=26, hcas=["card0"], interface="eth0"), Site(rdma="off")]
BARE = read_wishes({}, root=NOWHERE)
EVERY_VARIABLE = sorted(
    {name for facts in NODES for name in assess(facts, SITES[0]).env}
    | set(assess(NODES[0], SITES[0], replace(BARE, interface="eth0", tcp_because="asked")).env)
)
CHOICES = st.dictionaries(
    st.sampled_from(EVERY_VARIABLE), st.sampled_from(["0", "1", "-1", "19", "200", "card1", "^card1", "ib0", "IB"])
)


@given(st.sampled_from(NODES), st.sampled_from(SITES), CHOICES, CHOICES, CHOICES, st.sampled_from([None, "asked"]))
def test_no_variable_of_the_kits_replaces_a_choice_unsaid(facts, site, shell, site_env, job_env, tcp_because):
    wishes = replace(read_wishes(shell, root=NOWHERE), env=job_env, tcp_because=tcp_because)
    found = assess(facts, replace(site, env=site_env), wishes)
    said = [it.message.partition(" from ")[0] for it in found.findings if it.id == "inherited-replaced"]
    chosen = {**shell, **site_env, **job_env}
    lost = {f"{name}={value}" for name, value in chosen.items() if found.env.get(name, value) != value}
    # The site file's `env` is the kit's doing too. Only the job's own is the user's last word.
    lost |= {
        f"{name}={value}"
        for name, value in shell.items()
        if name not in job_env and found.env.get(name) == site_env.get(name, value) != value
    }
    assert lost <= set(said) and all(found.env[it.split("=")[0]] != it.split("=", 1)[1] for it in said)


@pytest.mark.parametrize(
    ("inherited", "level", "subsystems", "severities"),
    [
        ({}, "INFO", "INIT,NET,ENV", []),
        ({"NCCL_DEBUG": "WARN"}, "INFO", "INIT,NET,ENV", ["info"]),
        ({"NCCL_DEBUG": "TRACE", "NCCL_DEBUG_SUBSYS": "ALL"}, "TRACE", "ALL", ["info"]),
        ({"NCCL_DEBUG_SUBSYS": "COLL,NET"}, "INFO", "COLL,NET,INIT,ENV", ["info"]),
        ({"NCCL_DEBUG_SUBSYS": "^INIT,COLL"}, "INFO", "^COLL", ["info"]),
        ({"NCCL_DEBUG_SUBSYS": "^INIT"}, "INFO", "ALL", ["info"]),
        ({"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "/logs/%h"}, "INFO", "INIT,NET,ENV", ["warning"]),
    ],
)
def test_nccls_log_holds_what_was_asked_for_and_the_proof(inherited, level, subsystems, severities):
    settings = logging_settings(Path("/scratch"), inherited)
    env = {name: setting.value for name, setting in settings.items()}
    assert (env["NCCL_DEBUG"], env["NCCL_DEBUG_SUBSYS"]) == (level, subsystems) and shows_network(env)
    assert [it.severity for it in logging_findings(settings, read_wishes(inherited, root=NOWHERE))] == severities


def test_the_jobs_log_says_what_was_replaced_of_setup_and_of_nccls_file(launcher):
    (launcher.folder / "own.conf").write_text("NCCL_DEBUG_FILE=/logs/%h\nNCCL_SOCKET_IFNAME=ib0\n")
    setup = ["export NCCL_DEBUG_SUBSYS=COLL"]
    env = {"NCCL_CONF_FILE": "own.conf", "NCCL_NET": "IB"}
    program = python("import json, os; print('RESULT', json.dumps(dict(os.environ)))")
    launcher.job(command=program, runner="none", rdma="off", setup=setup, env=env)
    run = launcher.submit("--local")
    assert run.printed()["NCCL_DEBUG_SUBSYS"] == "COLL,INIT,NET,ENV"
    said = {line.partition(" gives way")[0].rpartition(": ")[2]: line for line in run.job_log.splitlines()}
    assert "warning" in said[f"NCCL_DEBUG_FILE=/logs/%h from {launcher.folder}/own.conf"]
    assert "to =lo" in said[f"NCCL_SOCKET_IFNAME=ib0 from {launcher.folder}/own.conf"]
    assert "NCCL_DEBUG_SUBSYS=COLL from the shell or `setup`" in said
    assert "to Socket" in said["NCCL_NET=IB from the job file"]
