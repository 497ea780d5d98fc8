"""What the nodes record about their links."""

import pytest

from rdma_launch.agent.evidence import TrafficMeter
from support.sysfs import Tree

PORT = "sys/class/infiniband/{}/ports/1/{}"


@pytest.fixture
def tree(tmp_path):
    return Tree(tmp_path / "root")


def test_data_counters_count_words_and_each_rails_busier_way_counts(tree):
    def count(rail, sent, received):
        tree.write(PORT.format(rail, "counters/port_xmit_data"), sent)
        tree.write(PORT.format(rail, "counters/port_rcv_data"), received)

    for rail in ("mlx5_0", "mlx5_1"):
        tree.hca(rail, rate=400)
        count(rail, 7, 7)
    meter = TrafficMeter(tree.root, ["mlx5_0:1", "mlx5_1:1"], None, now=100)
    count("mlx5_0", 7 + 10**10, 7 + 10**9)
    count("mlx5_1", 7, 7 + 10**10)
    meter.sample(101)
    meter.sample(104)
    rdma = {"rate_gbps": 800, "bytes": 8 * 10**10, "peak_gbps": 640}
    assert meter.report() == {"at_s": 4, "seconds": 4, "rdma": rdma}
    count("mlx5_0", 0, 0)  # Someone reset them.
    meter.sample(105)
    assert meter.report() == {"at_s": 5, "seconds": 1, "rdma": {"rate_gbps": 800, "bytes": 0, "peak_gbps": 0}}


def test_soft_roce_gives_packets_and_an_interface_may_have_no_speed(tree):
    tree.hca("rxe0", rate=2.5, layer="Ethernet")
    files = [PORT.format("rxe0", "hw_counters/sent_pkts"), "sys/class/net/eth0/statistics/rx_bytes"]
    tree.write("sys/class/net/eth0/speed", -1)
    for file in files:
        tree.write(file, 0)
    meter = TrafficMeter(tree.root, ["rxe0:1"], "eth0", now=0)
    for file in files:
        tree.write(file, 500_000)
    meter.sample(2)
    report = meter.report()
    assert report["rdma"] == {"rate_gbps": 2.5, "packets": 500_000}
    assert report["tcp"] == {"bytes": 500_000, "peak_gbps": 0.002}


def test_a_long_run_makes_few_reports(tree):
    meter = TrafficMeter(tree.root, [], None, now=0)
    reports = []
    for second in range(1, 86_401):
        meter.sample(second)
        if meter.due():
            reports.append(meter.report())
    assert 300 < len(reports) < 450
    assert sum(report["seconds"] for report in reports) == reports[-1]["at_s"] > 84_000
