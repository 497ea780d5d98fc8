import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from rdma_launch import collector
from rdma_launch.collector import Jobs, JobSeries, Sample, parse_message, read_jobs, render, write_part
from rdma_launch.run.metrics import FIGURES, TEXTS
from rdma_launch.supervisor.monitoring import figures_of
from rdma_launch.verl.metrics import NCCL_TIME, parse_step
from support.launcher import wait_for
from support.needs import needs, needs_namespace
from support.places import ROOT, shared
from support.sysfs import Tree, roce_gids


def parsed(samples):
    """By Prometheus's own client library."""
    return [it for family in text_string_to_metric_families(render(samples)) for it in family.samples]


def values(samples, name, *by):
    return {tuple(it.labels.get(label) for label in by): it.value for it in parsed(samples) if it.name == name}


@given(st.text(st.characters(exclude_categories=())) | st.text('\\"\n{},=n#\r '))
def test_any_text_stays_one_label(text):
    (sample,) = parsed([Sample("job", "A job.", {"name": text, "user": "ann"}, 1)])
    kept = "".join(it if it.isprintable() or it == "\n" else "\ufffd" for it in text)
    assert sample.labels == {"name": kept, "user": "ann"}


def test_a_real_nodes_counters(tmp_path):
    tree = Tree(tmp_path / "node")
    tree.add_flattened(shared("samples/sysfs_infiniband_h100.txt").read_text())
    samples = list(collector.port_samples(tree.root))
    assert values(samples, "rdma_port_sent_bytes_total", "device") == {("mlx5_0",): 4 * 230442669431839}
    assert set(values(samples, "rdma_port_rate_bytes_per_second", "device").values()) == {50e9}
    errors = values(samples, "rdma_port_errors_total", "counter")
    assert {name: count for (name,), count in errors.items() if count} == {"port_rcv_errors": 14, "roce_adp_retrans": 3}
    assert values(samples, "rdma_port_congestion_total", "counter") == {("port_xmit_wait",): 2489603687}


def test_the_probes_findings_name_their_ports_and_other_cards_are_left_out(tmp_path):
    tree = Tree(tmp_path / "node")
    for name, options in [("mlx5_0", {}), ("mlx5_1", {"rate": 100}), ("mlx5_2", {"state": "1: DOWN"}), ("store", {})]:
        tree.hca(name, **options)
    tree.site(hcas=["mlx5_0", "mlx5_1", "mlx5_2", "mlx5_3"], min_rate_gbps=400)
    tree.write("proc/self/limits", "Max locked memory 65536 65536 bytes")
    tree.write("sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data", "N/A (no PMA)")
    samples = list(collector.port_samples(tree.root))
    assert set(values(samples, "rdma_finding", "id", "subject")) == {
        ("port-slow", "mlx5_1:1"),
        ("port-down", "mlx5_2:1"),
        ("hca-missing", "mlx5_3"),
    }
    assert values(samples, "rdma_port_active", "device") == {("mlx5_0",): 1, ("mlx5_1",): 1, ("mlx5_2",): 0}
    assert values(samples, "rdma_port_sent_bytes_total") == {}


def test_pauses_of_each_member_of_a_bond(tmp_path, monkeypatch):
    tree = Tree(tmp_path / "node")
    tree.hca("mlx5_bond_0", layer="Ethernet", gids=roce_gids(1))
    tree.write("sys/class/infiniband/mlx5_bond_0/ports/1/gid_attrs/ndevs/0", "bond0")
    tree.write("sys/class/net/bond0/bonding/slaves", "a b")
    cards = {
        "a": {"rx_prio3_pause": 7, "rx_prio3_pause_duration": 2500000, "rx_prio3_pause_transition": 9},
        "b": {"tx_global_pause": 1, "tx_pfc_ena_frames_pri3": 2, "rx_priority_5_xoff.nic": 3, "rx_prio3_bytes": 9},
    }
    monkeypatch.setattr(collector, "read_statistics", lambda name: {**cards[name], "tx_pause_storm_error_events": 4})
    samples = list(collector.port_samples(tree.root))
    assert values(samples, "rdma_pfc_pauses_total", "interface", "direction", "priority") == {
        ("a", "received", "3"): 7,
        ("b", "sent", "all"): 1,
        ("b", "sent", "3"): 2,
        ("b", "received", "5"): 3,
    }
    assert values(samples, "rdma_pfc_paused_seconds_total", "interface") == {("a",): 2.5}
    assert values(samples, "rdma_pfc_storms_total", "interface") == {("a",): 4, ("b",): 4}


def test_the_kernel_gives_a_cards_statistics():
    needs("ip")
    needs_namespace()
    code = "from rdma_launch.collector import read_statistics as of; print(of('x')['peer_ifindex'], of('gone'))"
    script = f'ip link add name x index 70 type veth peer name y index 71; {sys.executable} -c "{code}"'
    done = subprocess.run([ROOT / "tools/offline", "sh", "-c", script], capture_output=True, text=True)
    assert done.stdout == "71 {}\n", done.stderr


def test_a_part_that_fails_says_so_and_keeps_no_old_figures(tmp_path):
    tree = Tree(tmp_path / "node")
    tree.hca("mlx5_0")
    assert write_part(tmp_path, "ports", lambda: collector.port_samples(tree.root)) is None
    tree.write("etc/rdma-launch/site.yaml", "[")
    assert "site.yaml" in write_part(tmp_path, "ports", lambda: collector.port_samples(tree.root))
    text = (tmp_path / "rdma-launch-ports.prom").read_text()
    assert 'rdma_collector_success{part="ports"} 0' in text and "mlx5_0" not in text


@pytest.fixture
def node():
    """This process is job 7's. A socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        jobs = Jobs({"7": os.getuid(), "8": None}, {os.getpid(): "7"})
        series = JobSeries(f"{folder}/socket", lambda: jobs)
        series.jobs, series.path = jobs, f"{folder}/socket"
        yield series


def call(node, *messages):
    job = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    job.connect(node.path)
    for message in messages:
        job.send(json.dumps(message).encode())
    return job


def steps(node):
    return values(node.samples(), "rdma_job_step", "slurm_job")


def test_a_job_has_one_voice_and_its_series_end_with_its_connection(node):
    with call(node, {"step": 1}, {"step": 2, "slurm_job": "8"}), call(node, {"step": 99}):
        assert steps(node) == steps(node) == {("7",): 2}
    assert steps(node) == {}
    assert set(values(node.samples(), "rdma_node_job", "slurm_job")) == {("7",), ("8",)}
    with call(node, {"step": 3}):
        assert steps(node) == {("7",): 3}
        node.jobs.owners.clear()
        assert list(node.samples()) == []


@pytest.mark.parametrize("stranger", ["in no job", "another user"])
def test_only_the_jobs_own_user_in_the_job_is_heard(node, stranger):
    node.jobs.of_process.clear() if stranger == "in no job" else node.jobs.owners.update({"7": os.getuid() + 1})
    with call(node, {"step": 1}):
        assert steps(node) == {}


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.just(10**400) | st.text(), st.lists, max_leaves=3
)


@given(
    st.binary() | st.dictionaries(st.sampled_from([*TEXTS, *FIGURES, "le"]), ANYTHING).map(json.dumps).map(str.encode)
)
def test_only_known_keys_with_plain_values_are_kept(message):
    for key, value in parse_message(message).items():
        assert isinstance(value, str) if key in TEXTS else key in FIGURES and value - value == 0


def test_a_message_that_is_nested_without_end_says_nothing():
    assert parse_message(b"[" * 8000) == {}


def test_a_process_that_only_calls_itself_slurmstepd_is_no_job(tmp_path):
    (tmp_path / "slurmstepd").symlink_to(shutil.which("bash"))
    title = "slurmstepd: [4000000007.batch]"
    with subprocess.Popen([title], executable=tmp_path / "slurmstepd", stdin=subprocess.PIPE) as process:
        wait_for(lambda: Path(f"/proc/{process.pid}/comm").read_text() == "slurmstepd\n")
        assert "4000000007" not in read_jobs().owners


def test_what_was_not_measured_has_no_series():
    def shown(**logged):
        line = json.dumps({"step": 1, "data": {"critic/score/mean": float("nan"), "timing_s/step": 2, **logged}})
        return parse_message(json.dumps(figures_of(parse_step(line.encode(), 1))).encode())

    assert shown() == {"step": 1, "step_seconds": 2, "reward_transport": "stock"}
    assert shown(**{"reward_transport/nccl_comm_time": 0.1}) == shown()
    assert shown(**{NCCL_TIME: 0.5})["nccl_comm_time_seconds"] == 0.5
