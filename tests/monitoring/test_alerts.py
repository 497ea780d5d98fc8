"""`promtool test rules`: each alert fires on its fault, and stays quiet on what looks like it."""

import collections
import json
import re
import subprocess
import sys

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from rdma_launch.collector import Sample, port_samples, render
from support.needs import needs, needs_namespace
from support.places import ROOT, shared
from support.prometheus import FILES, needs_prometheus
from support.sysfs import Tree

(GROUP,) = yaml.safe_load((FILES / "rules.yml").read_text())["groups"]
ALERTS = {rule["alert"]: rule for rule in GROUP["rules"] if "alert" in rule}
NODE = {"instance": "n1"}
JOB = {**NODE, "slurm_job": "7", "user": "ann", "name": "<b>"}
PORT = {**NODE, "device": "mlx5_0", "port": "1"}
ALWAYS = "1x120"


def series(metric, labels, values=ALWAYS, **more):
    """One value a minute."""
    pairs = ",".join(f"{name}={json.dumps(value)}" for name, value in {**labels, **more}.items())
    return {"series": f"{metric}{{{pairs}}}", "values": values}


def finding(kind, severity="error", values=ALWAYS, **more):
    return series("rdma_finding", NODE, values, id=kind, severity=severity, **more)


def on_tcp(requested):
    return series("rdma_job_info", JOB, transport="tcp", requested=requested)


def progress(values):
    return series("rdma_job_progress_timestamp_seconds", JOB, values)


def errors(values, counter="packet_seq_err"):
    return series("rdma_port_errors_total", PORT, values, counter=counter)


STORM = (PORT, "n1 mlx5_0:1 is in a storm of PFC pauses.")
MISSING = (NODE, "n1: its metrics are missing or old.")
SLOW = {"subject": "mlx5_0:1", "message": "mlx5_0:1: link is 100 Gb/s, expected 400."}
# The alert, the minute, its labels and summary, and the series.
FIRING = [
    ("RdmaJobOnTcp", 2, JOB, "Job 7 of ann runs over TCP, not RDMA.", on_tcp("prefer")),
    (
        "RdmaPortDown",
        3,
        {**NODE, "subject": "mlx5_0:1"},
        "n1: mlx5_0:1 is down or missing.",
        finding("port-down", values="1 1 stale", subject="mlx5_0:1", message="Polling"),
        finding("port-down", values="_ _ 1x9", subject="mlx5_0:1", message="Disabled"),
    ),
    ("RdmaPortDown", 3, NODE, "n1: every RDMA port is down or missing.", finding("no-rdma")),
    ("RdmaPortSlow", 3, {**NODE, **SLOW}, f"n1 {SLOW['message']}", finding("port-slow", **SLOW)),
    (
        "RdmaErrorsRising",
        20,
        {**PORT, "counter": "packet_seq_err"},
        "n1 mlx5_0:1: packet_seq_err keeps rising.",
        errors("0+2x30"),
    ),
    ("RdmaPfcStorm", 5, *STORM, series("rdma_pfc_paused_seconds_total", PORT, "0+50x9")),
    ("RdmaPfcStorm", 5, *STORM, series("rdma_pfc_pauses_total", PORT, "0+6000000x9")),
    ("RdmaPfcStorm", 5, *STORM, series("rdma_pfc_storms_total", PORT, "0 1x9")),
    (
        "RdmaQosDrift",
        6,
        NODE,
        "n1: 2 setting(s) of the rails differ from the policy.",
        series("rdma_qos_drift", NODE, "2x9"),
    ),
    (
        "RdmaJobStalled",
        31,
        JOB,
        "Job 7 of ann has made no step for 31m 0s.",
        progress("0x60"),
        series("rdma_job_step_seconds", JOB, "60x60"),
    ),
    ("RdmaJobStalled", 61, JOB, "Job 7 of ann has made no step for 1h 1m 0s.", progress("0x70")),
    (
        "RdmaAggregationSlow",
        16,
        JOB,
        "Job 7 of ann takes 2ms to gather a reward.",
        series("rdma_job_aggregation_seconds", JOB, "0.002x30"),
    ),
    ("RdmaMetricsMissing", 6, *MISSING, series("up", NODE, "0x9", job="rdma-launch")),
    ("RdmaMetricsMissing", 6, *MISSING, series("rdma_collector_success", NODE, "0x9", part="drift")),
    ("RdmaMetricsMissing", 17, *MISSING, series("rdma_collector_timestamp_seconds", NODE, "0x30", part="drift")),
    ("RdmaMetricsMissing", 9, *MISSING, series("rdma_collector_success", NODE, "1 stale"), series("up", NODE)),
]
# The alert, for how many minutes, and the series.
QUIET = [
    ("RdmaJobOnTcp", 5, on_tcp("off")),
    ("RdmaJobOnTcp", 5, on_tcp("prefer"), series("rdma_site_rdma_off", NODE)),
    ("RdmaJobOnTcp", 5, series("rdma_job_info", JOB, transport="rdma", requested="prefer")),
    ("RdmaPortDown", 5, finding("port-down", "info")),
    ("RdmaPortDown", 5, finding("port-down", values="1 1 stale")),
    ("RdmaPortSlow", 5, finding("port-slow", values="1 stale"), finding("gpudirect-disabled")),
    ("RdmaErrorsRising", 30, errors("14x30")),
    ("RdmaErrorsRising", 30, errors("0 0 900x30")),
    ("RdmaErrorsRising", 30, errors("900 900 0x30")),
    ("RdmaErrorsRising", 30, errors("0+5x30", "roce_adp_retrans")),
    (
        "RdmaPfcStorm",
        9,
        series("rdma_pfc_paused_seconds_total", PORT, "0+3x9"),
        series("rdma_pfc_pauses_total", PORT, "0+6000000x9"),
        series("rdma_pfc_storms_total", PORT, "4x9"),
    ),
    ("RdmaQosDrift", 9, series("rdma_qos_drift", NODE, "0 1 1 1 0x9")),
    ("RdmaJobStalled", 70, progress("0+60x70"), series("rdma_job_step_seconds", JOB, "60x70")),
    ("RdmaJobStalled", 70, progress("0x70"), series("rdma_job_step_seconds", JOB, "1500x70")),
    ("RdmaJobStalled", 70, progress("0x50 stale")),
    ("RdmaAggregationSlow", 30, series("rdma_job_aggregation_seconds", JOB, "0.0004x5 0.5 0.0004x30")),
    ("RdmaAggregationSlow", 30, series("rdma_job_aggregation_seconds", JOB, "0.002x9 stale")),
    (
        "RdmaMetricsMissing",
        30,
        series("up", NODE, job="rdma-launch"),
        series("rdma_collector_success", NODE),
        series("rdma_collector_timestamp_seconds", NODE, "0+60x30"),
    ),
    ("RdmaMetricsMissing", 30, series("rdma_collector_success", NODE, "1 stale"), series("up", NODE, "1 stale")),
]


SCRAPE = """
import subprocess, sys, time, urllib.request
options = ["disable-defaults", "infiniband", "textfile", f"textfile.directory={sys.argv[2]}"]
command = ["prometheus-node-exporter", "--web.listen-address=127.0.0.1:9100", "--web.disable-exporter-metrics"]
exporter = subprocess.Popen([*command, f"--path.sysfs={sys.argv[1]}", *(f"--collector.{it}" for it in options)])
while exporter.poll() is None:
    try:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        print(opener.open("http://127.0.0.1:9100/metrics").read().decode())
        exporter.kill()
        exporter.wait()
    except OSError:
        time.sleep(0.05)
"""


def sent_percent(inputs, percent, minute):
    wanted = [{"labels": series("", PORT, direction="sent")["series"], "value": percent}]
    check = {"expr": 'round(100 * rdma:port_utilisation:ratio{direction="sent"})', "exp_samples": wanted}
    return {"input_series": inputs, "promql_expr_test": [{**check, "eval_time": f"{minute}m"}]}


def promtool(folder, tests):
    needs_prometheus()
    suite = {"rule_files": [str(FILES / "rules.yml")], "tests": [{"interval": "1m", **it} for it in tests]}
    (folder / "suite.yml").write_text(json.dumps(suite))
    done = subprocess.run(["promtool", "test", "rules", folder / "suite.yml"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_each_alert_fires(tmp_path):
    tests = []
    for name, minute, labels, summary, *inputs in FIRING:
        rule = ALERTS[name]
        alert = {
            "exp_labels": {**labels, **rule["labels"]},
            "exp_annotations": {**rule["annotations"], "summary": summary},
        }
        check = {"eval_time": f"{minute}m", "alertname": name, "exp_alerts": [alert]}
        tests.append({"input_series": inputs, "alert_rule_test": [check]})
    assert {case[0] for case in FIRING} == set(ALERTS)
    promtool(tmp_path, tests)


def test_each_alert_stays_quiet(tmp_path):
    tests = [
        {"input_series": inputs, "alert_rule_test": [{"eval_time": f"{n}m", "alertname": name} for n in range(minutes)]}
        for name, minutes, *inputs in QUIET
    ]
    assert {case[0] for case in QUIET} == set(ALERTS)
    promtool(tmp_path, tests)


def test_utilisation_prefers_node_exporter_and_is_not_misled_by_the_collectors_clock(tmp_path):
    rail = [series("rdma_port_info", PORT), series("rdma_port_rate_bytes_per_second", PORT, "100x9")]
    # The collector's readings are 45 s apart, and the scrapes 60 s.
    rail += [series("rdma_collector_timestamp_seconds", NODE, "0+45x9", part="ports")]
    rail += [series("rdma_port_sent_bytes_total", PORT, "0+2250x9")]
    exporter = [series("node_infiniband_port_data_transmitted_bytes_total", PORT, "0+4800x9")]
    exporter += [series("node_infiniband_port_data_transmitted_bytes_total", PORT, "0+60x9", device="storage")]
    promtool(tmp_path, [sent_percent(rail, 50, minute=5), sent_percent(rail + exporter, 80, minute=5)])


@pytest.mark.parametrize("with_soft_roce", [False, True])
def test_utilisation_on_a_real_nodes_sysfs(tmp_path, with_soft_roce):
    """Two scrapes of the real node_exporter, which one Soft-RoCE device makes give up on all."""
    needs_prometheus()
    needs("ip")
    needs_namespace()
    tree = Tree(tmp_path / "node")
    tree.add_flattened(shared("samples/sysfs_infiniband_h100.txt").read_text())
    for device in (tree.root / "sys/class/infiniband").iterdir():
        (device / "ports/1/counters").mkdir(exist_ok=True)
    if with_soft_roce:
        tree.hca("rxe0", layer="Ethernet", rate=2.5, model=None)
    counter = tree.root / "sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data"
    seen = collections.defaultdict(list)
    for minute in (0, 1):
        clock = Sample("rdma_collector_timestamp_seconds", "The clock.", {"part": "ports"}, 1e9 + 60 * minute)
        (tmp_path / "ports.prom").write_text(render([*port_samples(tree.root), clock]))
        command = [ROOT / "tools/offline", sys.executable, "-c", SCRAPE, tree.root / "sys", tmp_path]
        for family in text_string_to_metric_families(subprocess.check_output(command, text=True)):
            for it in family.samples:
                seen[series(it.name, NODE, **it.labels)["series"]].append(f"{it.value:.0f}")
        # 80% of 400 Gb/s for a minute, in words of four bytes.
        counter.write_text(str(int(counter.read_text()) + 320 * 10**9 * 60 // 32))
    assert any("node_infiniband_port_data" in name for name in seen) != with_soft_roce
    inputs = [{"series": name, "values": " ".join(values)} for name, values in seen.items()]
    promtool(tmp_path, [sent_percent(inputs, 80, minute=1)])


def test_each_alert_has_its_runbook_entry():
    headings = re.findall(r"^### (Rdma\w+)$", (ROOT / "docs/monitoring.md").read_text(), re.MULTILINE)
    assert headings == list(ALERTS)
    assert all(it["annotations"]["runbook"] == f"docs/monitoring.md#{name.lower()}" for name, it in ALERTS.items())
