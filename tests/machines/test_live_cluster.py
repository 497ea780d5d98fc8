"""Containers with real systemd, Slurm and firewalls, and stand-in cards.

The tests share one cluster, and run in this file's order. None may count on a test that has the mark `soak`, unless it
has that mark too.
"""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from labkit.enclosure import LabError
from labkit.machines.lab import Machines
from support.launcher import wait_for
from support.site import INSTALL, Site, errors, flat

pytestmark = [pytest.mark.guests, pytest.mark.timeout(1800), pytest.mark.xdist_group("containers")]

FINGERPRINT = "find /etc /opt /usr/local /var/lib/dpkg/status -type f | sort | xargs cat | md5sum; ip -br address"
# Each shuts everything but SSH and a port of the site's own.
FIREWALLS = {
    "m1": """echo 'flush ruleset
        table inet site { chain input { type filter hook input priority 0; policy drop;
        iif lo accept; ct state established,related accept; ip protocol icmp accept;
        tcp dport {22, 8443} accept; };}' > /etc/nftables.conf
        systemctl reload nftables""",
    "m2": f"{INSTALL} firewalld; systemctl disable --now nftables; systemctl start firewalld\n"
    "firewall-cmd --add-port=8443/tcp",
    "m3": f"{INSTALL} ufw; ufw allow 22/tcp; ufw allow 8443/tcp; ufw deny 4791/udp\n"
    "ufw logging off; ufw --force enable",
}
SHOW_RULES = {"m1": "nft list ruleset", "m2": "firewall-cmd --list-all", "m3": "ufw status"}
JOB = {"name": "env", "nodes": 2, "gpus_per_node": 0, "runner": "none", "command": ["printenv", "NCCL_IB_DISABLE"]}


@pytest.fixture(scope="module")
def bare():
    with Machines.temporary("containers", 3) as machines:
        site = Site(machines)
        site.newcomer = site.compute.pop("m3")
        site.variables.update(slurm_accounting_enabled=True, runtime_env={"GREETING": "it's $(here) {{ '{{' }}"})
        for host, script in FIREWALLS.items():
            site.on(host, script)
        before = site.on("m2", FINGERPRINT)
        site.dry_run = site.play("site.yml", "--check", "--diff")
        rails = [{"interface": "eth7"}, {"interface": "eth0"}]
        site.refused = site.play("site.yml", rdma_rails=rails, slurm_uid=1000, fails=True)
        site.untouched = site.on("m2", FINGERPRINT) == before
        yield site


@pytest.fixture(scope="module")
def two_nodes(bare):
    bare.cut_off(at="Change what differs on the rails")
    bare.play("site.yml", "--skip-tags=verify")
    bare.before_verification = [bare.node(name) for name in bare.compute]
    bare.play("site.yml", "--tags=verify")
    return bare


@pytest.fixture(scope="module")
def site(two_nodes):
    two_nodes.compute["m3"] = two_nodes.newcomer
    two_nodes.compute["m3"]["rdma_rails"][0]["gateway"] = "10.78.0.254"
    two_nodes.play("site.yml", "--limit=m3")
    return two_nodes


def submit(site, **keys):
    script = f"cd /tmp; echo '{json.dumps({**JOB, **keys})}' > job.yaml; rdma-launch submit job.yaml --wait 2>&1"
    return site.on("m1", script, user="admin")


def test_a_dry_run_shows_a_bare_hosts_drift_and_a_contradiction_stops_before_any_change(bare):
    for line in ("+slurmd", "+NodeName=m2", "+* - memlock unlimited", "udp 4791 10.78.0.12/32", "+++ after: eth1 PFC"):
        assert line in bare.dry_run.output
    for words in ("`rdma_rails` names the interface eth7", "eth0, the management interface", "`slurm_uid`"):
        assert words in bare.refused.output
    summary = bare.dry_run.output.partition("HOST  WOULD CHANGE  NEEDS\n")[2].partition("PLAY RECAP")[0]
    assert re.match(r"m1 +\d+ +-\nm2 +\d+ +-\n", summary) and len(summary.splitlines()) < 60, summary
    assert "Install and configure Slurm: packages" in summary
    assert bare.untouched and bare.refused.changed == {}


def test_limit_adds_a_node_and_then_nothing_is_left_to_change(site):
    assert site.before_verification == ["drained rdma-launch verification: not verified yet"] * 2
    assert sorted(site.on("m2", "srun -N3 hostname").split()) == ["m1", "m2", "m3"]
    wait_for(lambda: "COMPLETED" in site.on("m1", "sacct -n -X -o State"))
    assert site.on("m2", "getent hosts m3 m2").split() == ["10.77.0.13", "m3", "10.77.0.12", "m2"]
    assert "via 10.78.0.254" in site.on("m3", "ip route get 10.99.0.1 from 10.78.0.13")
    # Slurm itself has run the health check.
    wait_for(lambda: " ok: " in site.on("m1", "sinfo -h -n m3 -O Comment:200"))
    writes = site.on("m2", "cat /run/lab/mlnx_qos.log")
    again = site.play("site.yml", "--diff", "-v")
    assert again.changed == {} and site.on("m2", "cat /run/lab/mlnx_qos.log") == writes
    assert len(again.module_runs) == 3 and max(again.module_runs.values()) <= 25
    assert site.on("m1", "base64 -w0 /etc/munge/munge.key")[:20] not in again.output + site.on("m2", "journalctl")
    assert json.loads(site.on("m3", "cat /etc/rdma-launch/site.yaml"))["env"] == {"GREETING": "it's $(here) {{"}


def test_each_firewall_keeps_its_rules_and_is_mended_by_a_limited_run(site):
    for host, command in SHOW_RULES.items():
        rules = site.on(host, command)
        assert all(it in rules for it in ("8443", "4791", "10.77.0.11", "10.79.0.12")) and ".0.0/24" not in rules
    site.on("m1", "systemctl reload nftables")
    wait_for(lambda: "rdma-launch udp 4791" in site.on("m1", SHOW_RULES["m1"]))
    site.on("m3", "iptables -I INPUT -p tcp --syn --dport 20000:60999 -j DROP")
    hosts = site.verify(fails=True, verify_timeout_s=2)
    assert [list(errors(host)) for host in hosts.values()] == [[], [], ["tcp-blocked"]]
    assert site.play("site.yml", "--limit=m3").changed == {"m3": 1}
    assert "20000:60999" in site.on("m3", "iptables -S INPUT")
    assert site.on("m3", "grep -c ^NodeName /etc/slurm/slurm.conf; grep -c ^10.77 /etc/hosts") == "3\n3\n"


@pytest.mark.soak
def test_verification_tells_a_small_mtu_from_low_bandwidth_and_survives_a_dead_card(site):
    on_the_switch = site.machines.command(["ip", "link", "set", "m2-eth2", "mtu"])
    subprocess.run([*on_the_switch, "1500"], check=True)
    hosts = site.verify(fails=True)
    subprocess.run([*on_the_switch, "9216"], check=True)
    assert [list(errors(host)) for host in hosts.values()] == [[], ["path-mtu"], []]
    rails = [{"interface": "eth1"}, {"interface": "eth9"}]
    (host,) = site.verify("--limit=m3", fails=True, rdma_rails=rails, verify_min_bandwidth_gbps=400).values()
    assert host["partner"] == "m1" and {"hca-missing", "bandwidth-low"} <= set(errors(host))
    assert "`verify_min_bandwidth_gbps` to 340" in errors(host)["bandwidth-low"]["fix"]


def test_a_pfc_change_waits_for_jobs_and_resumes_only_what_it_drained(site):
    site.on("m1", "scontrol update NodeName=m3 State=DRAIN Reason='bad fan'")
    site.on(
        "m2",
        "mlnx_qos -i eth1 --pfc 0,0,0,0,1,0,0,0; sbatch -w m2 -D /tmp --wrap 'until [ -e go ]; do sleep 0.2; done'",
    )
    site.on("m3", "mlnx_qos -i eth2 -d fw --trust=pcp")
    wait_for(lambda: site.node("m2") in ("mixed", "allocated"))
    drift = site.play("site.yml", "--tags=fabric", "--check", "--diff")
    assert "after: eth1 PFC\n@@ -1 +1 @@\n-4\n+3" in drift.output and sorted(drift.changed) == ["m2", "m3"]
    assert re.search(r"\nm1 +nothing +-\nm2 +1 +a drain\n", drift.output)
    renamed = site.play("site.yml", fails=True, slurm_partitions=[{"name": "gpu", "group": "compute"}])
    assert re.search(
        r"the partition main would go, and these jobs with it: \d+ \(root, running\)", flat(renamed.output)
    )
    assert renamed.changed == {}
    with ThreadPoolExecutor() as pool:
        run = pool.submit(site.play, "site.yml", "--tags=fabric")
        try:
            wait_for(lambda: site.node("m2") == "draining rdma-launch maintenance", timeout=120)
            assert site.on("m2", "tail -n 1 /run/lab/mlnx_qos.log").endswith("0,0,0,0,1,0,0,0\n")
        finally:
            site.on("m2", "touch /tmp/go")
        run.result()
    assert site.on("m2", "tail -n 1 /run/lab/mlnx_qos.log").endswith("0,0,0,1,0,0,0,0\n")
    wait_for(lambda: site.node("m2") == "idle")
    assert site.node("m3") == "drained bad fan"
    site.on("m1", "scontrol update NodeName=m3 State=RESUME")


@pytest.mark.soak
def test_a_batch_that_fails_stops_the_roll_out_and_the_next_run_finishes_it(site):
    site.cards("m1", state="1: DOWN")
    options = {"roce_mtu": 9000, "rdma_batches": [2], "verify_settle_s": 0}
    failed = site.play("site.yml", "--tags=fabric", fails=True, **options)
    assert "[port-down]" in failed.output and "Stopped, because m1 failed" in flat(failed.output)
    assert site.node("m1") == "drained rdma-launch maintenance" and site.node("m2").startswith("idle")
    assert site.on("m3", "cat /sys/class/net/eth1/mtu") == "4200\n"
    site.cards("m1")
    site.play("site.yml", "--tags=fabric", **options)
    site.variables["roce_mtu"] = 9000
    wait_for(lambda: {site.node(name) for name in site.compute} == {"idle"})


def test_rollback_moves_jobs_to_tcp_and_site_yml_brings_rdma_back(site):
    site.play("playbooks/rollback.yml", rdma_batches=[3])
    shown = site.on("m2", "mlnx_qos -i eth1")
    assert "trust state: pcp" in shown and "enabled     0   0   0   0   0" in shown
    # The containers share no folder, so the job's head must be where it is submitted.
    assert "the site has turned RDMA off" in submit(site, sbatch={"nodelist": "m1,m2"})
    with pytest.raises(LabError, match="requires RDMA, but m1, m2: the site has turned RDMA off"):
        submit(site, rdma="require", sbatch={"nodelist": "m1,m2"})
    site.play("site.yml", rdma_batches=[3])
    # The stand-in cards can carry no exchange.
    assert "TCP" not in submit(site, rdma="require", preflight=False, sbatch={"nodelist": "m1,m2"})
    assert "nccl.conf" not in site.on("m2", "ls /etc")


def test_a_decommissioned_node_cannot_submit(site):
    settings = site.on("m3", "cat /etc/slurm/slurm.conf")
    site.play("playbooks/decommission.yml", "--limit=m3")
    del site.compute["m3"]
    assert site.on("m1", "sinfo -h -N -o %N") == "m1\nm2\n"
    assert "10.77.0.13" not in site.on("m1", "cat /etc/hosts /etc/chrony/chrony.conf")
    assert site.on("m3", "ls /etc/munge /etc/slurm/slurm.conf /opt 2>/dev/null || true").split() == [
        "/etc/munge:",
        "/opt:",
    ]
    with_a_key_of_its_own = "mungekey; chown munge /etc/munge/*; systemctl start munge"
    site.on("m3", f"cat > /etc/slurm/slurm.conf <<'END'\n{settings}MessageTimeout=2\nEND\n{with_a_key_of_its_own}")
    with pytest.raises(LabError, match="Batch job submission failed"):
        site.on("m3", "sbatch --wrap true")


@pytest.mark.soak
def test_on_a_sites_own_slurm_the_health_check_drains_with_no_edit_and_is_removed_whole(site):
    as_the_site_has_it = (
        "mkdir -p /etc/slurm/prolog.d; ln -s /bin/true /etc/slurm/prolog.d/site.sh\n"
        "sed -i '/^HealthCheck/d; s|^Prolog=.*|Prolog=/etc/slurm/prolog.d/*.sh|' /etc/slurm/slurm.conf"
    )
    for host in site.compute:
        site.on(host, as_the_site_has_it)
    site.on("m1", "scontrol reconfigure")
    before = site.on("m2", "cat /etc/slurm/slurm.conf; ls /etc/slurm/prolog.d /etc/systemd/system")
    options = {"slurm_enabled": False, "slurm_accounting_enabled": False}
    options.update(health_interval_s=2, health_fault_s=2, health_max_drained=1)
    site.play("site.yml", "--tags=health", "--limit=m2", **options)
    assert site.on("m2", "ls /etc/slurm/prolog.d; srun -w m2 hostname").split() == [
        "rdma-launch-health.sh",
        "site.sh",
        "m2",
    ]
    site.on("m2", "mlnx_qos -i eth2 --pfc 0,0,0,0,1,0,0,0")
    wait_for(lambda: site.node("m2") == "drained rdma-launch health: QoS drift: eth2 PFC is 4, not 3")
    site.play("site.yml", "--tags=health", "--limit=m2", health_enabled=False, **options)
    wait_for(lambda: site.node("m2") == "idle")
    assert site.on("m2", "cat /etc/slurm/slurm.conf; ls /etc/slurm/prolog.d /etc/systemd/system") == before
    assert "rdma-launch" not in site.on("m2", "scontrol show node m2; ls /usr/local/sbin")
