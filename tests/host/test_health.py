"""What counts as a fault, and when. tests/lab/test_health.py has the real Slurm."""

import os
import shutil
import subprocess
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.host.health import examination
from rdma_launch.host.health.examination import History
from rdma_launch.host.policy import Policy, Qos, Rail
from rdma_launch.host.qos import qos_changes
from rdma_launch.host.system import save_state
from support.health import make_hosts
from support.places import ROOT
from support.sysfs import CX6

PORT = "sys/class/infiniband/mlx5_1/ports/1"


@pytest.fixture
def host(tmp_path, monkeypatch):
    return make_hosts(tmp_path, monkeypatch, 2)[-1]


def remove_card(host):
    shutil.rmtree(host.tree.root / "sys/class/infiniband/mlx5_1")


@pytest.mark.parametrize(
    ("break_it", "reason"),
    [
        (lambda host: host.link(up=False), "mlx5_1:1 is DOWN (Polling)"),
        (lambda host: host.tree.hca("mlx5_1", state="2: INIT"), "mlx5_1:1 has a link but is stuck in INIT"),
        (lambda host: host.tree.hca("mlx5_1", rate=100), "mlx5_1:1 link is 100 Gb/s, expected 400"),
        (remove_card, "mlx5_1"),
    ],
)
@pytest.mark.parametrize("named", [True, False])
def test_a_fault_drains_once_it_has_lasted_and_the_node_returns_once_it_has_been_well(host, break_it, reason, named):
    if not named:
        host.tree.site(fabric="infiniband")
    break_it(host)
    assert host.check(2)["health"] == host.level == "suspect" and not host.drained
    assert host.check()["action"] == "drained" and host.node.reason.startswith(f"rdma-launch health: {reason}")
    host.link(up=True)
    assert host.check(4)["health"] == "ok" and host.level == "recovering" and host.drained
    assert host.check()["action"] == "resumed" and not host.drained
    assert host.node.comment.endswith("ok: 2 rails at 400 Gb/s]")


def test_short_faults_do_not_add_up_and_many_quick_checks_are_not_a_long_time(host):
    for _ in range(2):
        host.link(up=False)
        host.check(50, every=1)
        host.link(up=True)
        host.check()
    assert not host.drained and host.level == "ok"


def test_a_port_outside_the_policy_or_never_cabled_is_no_fault(host):
    host.tree.hca("mlx5_2", state="1: DOWN")
    assert host.check(5)["health"] == "ok"
    host.tree.site(fabric="infiniband")
    assert host.check(5)["detail"] == "2 rails at 400 Gb/s"


def test_slow_is_against_the_policys_rate_or_else_the_same_kind_of_card(host):
    host.tree.site(hcas=["mlx5_0", "mlx5_2"])
    host.tree.hca("mlx5_2", rate=200, model=CX6)
    assert host.check()["detail"] == "2 rails at 200/400 Gb/s"
    host.tree.hca("mlx5_0", rate=200)
    assert host.check()["detail"] == "mlx5_0:1 link is 200 Gb/s, expected 400"
    host.tree.site(hcas=["mlx5_0", "mlx5_2"], min_rate_gbps=200)
    assert host.check()["health"] == "ok"


def test_an_efa_device_that_vanishes_is_a_fault(host):
    host.tree.site(fabric="efa")
    shutil.rmtree(host.tree.root / "sys/class/infiniband")
    for name in ("efa_0", "efa_1"):
        host.tree.hca(name, rate=100, layer="Unknown")
    host.enter()
    save_state("rails", asdict(Policy("efa", (Rail(hca="efa_0:1"), Rail(hca="efa_1:1")))))
    assert host.check()["detail"] == "2 rails at 100 Gb/s"
    shutil.rmtree(host.tree.root / "sys/class/infiniband/efa_1")
    assert host.check()["detail"] == "efa_1:1 is missing"


@pytest.mark.parametrize(
    ("counter", "values", "reason"),
    [
        ("symbol_error", [65000] * 8, None),
        ("symbol_error", [0, 5000, 5000, 5000, 5001, 5001], None),
        ("symbol_error", [9000, 0, 0, 9000, 0, 0], None),
        ("symbol_error", range(40), None),
        ("symbol_error", [7, 107, 207], None),
        ("symbol_error", [7, 107, 207, 307], "symbol_error is rising: by 300 in 10 min"),
        ("symbol_error", [900, 1000, 3, 103], "symbol_error is rising: by 200 in 10 min"),
        ("port_rcv_errors", range(0, 24, 2), "port_rcv_errors is rising: by 20 in 10 min"),
        ("packet_seq_err", range(0, 10**7, 10**6), None),
        ("link_downed", [40, 41, 41, 42, 42, 42], None),
        ("link_downed", [40, 46, 46, 46, 46], None),
        ("link_downed", [40, 41, 41, 42, 42, 43], "is flapping: down 3 times in 10 min"),
    ],
)
def test_only_a_counter_that_keeps_rising_drains(host, counter, values, reason):
    for value in values:
        host.count(counter, value)
        host.check(every=35)
    assert host.node.reason == (f"rdma-launch health: mlx5_1:1 {reason}" if reason else "")
    host.check(25)
    assert not host.drained


def test_flapping_is_seen_on_a_port_with_no_counter(host):
    for up in (False, True) * 3:
        host.link(up)
        host.check()
    assert "mlx5_1:1 is flapping: down 3 times" in host.node.reason


@pytest.mark.parametrize(("rise", "drained"), [(60, False), (600, True)])
def test_checks_that_are_an_hour_apart_judge_the_rate(host, rise, drained):
    for turn in range(4):
        host.count("symbol_error", turn * rise // 2)
        host.check(every=3600)
    assert host.drained == drained


@given(st.lists(st.integers(0, 2**59), max_size=20))
def test_a_counter_that_never_rises_is_never_rising(counts):
    history = History()
    assert not any(history.rising("c", it, 1, 600, 30 * n) for n, it in enumerate(sorted(counts, reverse=True)))


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (f"{PORT}/state", ""),
        (f"{PORT}/state", "\x00\x1b[2J"),
        ("etc/rdma-launch/site.yaml", "{"),
        ("state/rails.json", '{"surprise": 1}'),
        ("state/health-rails.json", "]"),
    ],
)
def test_what_cannot_be_read_neither_drains_nor_resumes(host, path, text):
    def with_the_file_spoilt():
        file = host.tree.root / path
        before = file.read_bytes() if file.exists() else b"{}"
        host.tree.write(path, text)
        result = host.check(10)
        file.write_bytes(before)
        return result

    assert with_the_file_spoilt()["health"] == host.level == "unknown" and not host.drained
    host.link(up=False)
    host.check(3)
    host.link(up=True)
    host.reboot()
    with_the_file_spoilt()
    assert host.drained
    assert host.check(5) and not host.drained


def test_a_file_that_hangs_is_an_unknown(host, monkeypatch):
    monkeypatch.setattr(examination, "_PATIENCE_S", 0.05)
    (host.tree.root / PORT / "state").unlink()
    os.mkfifo(host.tree.root / PORT / "state")
    assert host.check(4)["detail"] == "the check failed: no answer in 0.05 s" and not host.drained


def test_a_damaged_memory_is_a_fresh_start(host):
    host.tree.write("run/rdma-launch-health.json", '{"history": {"faults": 3}}')
    assert host.check()["health"] == "ok"


class TestRoce:
    POLICY = Policy("roce", (Rail("ens0"), Rail("ens1")), 4200, Qos(3, 26, 6, 48))

    @pytest.fixture(autouse=True)
    def rails(self, host, tmp_path, monkeypatch):
        """With the stand-in for mlnx_qos, and one rail's turn in each check."""
        monkeypatch.setenv("PATH", f"{ROOT}/tools/labkit/machines/stand_ins/usr/local/bin:{os.environ['PATH']}")
        monkeypatch.setenv("MLNX_QOS_STATE", str(tmp_path))
        monkeypatch.setattr(examination, "_QOS_BUDGET_S", 0)
        host.enter()
        host.tree.site(fabric="roce")
        save_state("rails", asdict(self.POLICY))
        for index in range(2):
            host.tree.hca(f"mlx5_{index}", layer="Ethernet")
            host.tree.write(f"sys/class/infiniband/mlx5_{index}/ports/1/gid_attrs/ndevs/0", f"ens{index}")
            host.tree.write(f"sys/class/net/ens{index}/mtu", 4200)
            for change in qos_changes(f"ens{index}", None, self.POLICY, True, host.tree.root):
                change.apply()

    def pfc(self, mask):
        subprocess.run(["mlnx_qos", "-i", "ens1", "--pfc", mask], check=True, capture_output=True)

    def test_drift_drains_and_no_reboot_resumes_before_every_rail_was_read(self, host, tmp_path):
        self.pfc("0,0,0,0,1,0,0,0")
        host.tree.write("sys/class/net/ens1/mtu", 1500)
        writes = (tmp_path / "mlnx_qos.log").read_text()
        host.check(4)
        assert host.node.reason == "rdma-launch health: QoS drift: ens1 PFC is 4, not 3, ens1 MTU is 1500, not 4200"
        host.reboot()
        host.configure(recover_s=0)
        assert host.check()["health"] == "ok" and host.drained
        assert host.check()["health"] == "suspect" and (tmp_path / "mlnx_qos.log").read_text() == writes

    def test_a_broken_tool_drains_nothing_and_hides_no_dead_port(self, host, tmp_path):
        self.pfc("0,0,0,0,0,0,0,0")
        assert host.check(2)["health"] == "suspect"
        (tmp_path / "ens1.json").write_text("{")
        assert "the QoS of ens1 cannot be read" in host.check(5)["detail"] and not host.drained
        host.tree.hca("mlx5_0", layer="Ethernet", state="1: DOWN")
        host.check(3)
        assert host.node.reason == "rdma-launch health: mlx5_0:1 is DOWN (Polling)"

    def test_the_interfaces_own_counters_count(self, host):
        for turn in range(4):
            host.tree.write("sys/class/net/ens1/statistics/rx_crc_errors", 50 * turn)
            host.tree.write("sys/class/net/ens0/carrier_down_count", turn)
            host.check()
        assert "mlx5_0:1 is flapping" in host.node.reason and "mlx5_1:1 rx_crc_errors is rising" in host.node.reason
