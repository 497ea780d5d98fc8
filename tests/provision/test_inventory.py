import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.host import Host
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.host_rules import host_problems
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.inventory_rules import inventory_problems
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.variables import misspellings, options, read_settings
from hypothesis import given, settings
from hypothesis import strategies as st

from support.places import ROOT
from support.surveys import facts

GROUPS = {"controller": ["head"], "compute": ["gpu01"]}
WATCHED = {"monitoring_enabled": True, "monitoring_server": "gpu01"}
OFED = {"rdma_driver_kind": "mlnx_ofed", "rdma_driver_version": "24.10-3.2.5.0"}

REPLACING = {"slurm_replace_existing": True}
KEPT = {"rdma_keep": ["qos"]}


def pfc_on(*priorities, dscp_map=None):
    return {"kept_qos": {"ens1": {"pfc": list(priorities), "dscp_map": dscp_map}}}


def problems(variables, groups=GROUPS, found=None):
    settings, wrong = read_settings({"rdma_fabric": "roce", **variables})
    host = Host("gpu01", settings, ["compute"])
    wrong = [*misspellings(variables), *inventory_problems(host, wrong, groups)]
    return [f"{it.message} {it.fix}" for it in wrong or host_problems(host, found or facts())]


def playbook(*arguments):
    """No host is ever contacted: `false` stands in ssh's place."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE_")}
    env.update(ANSIBLE_SSH_EXECUTABLE="false", LC_ALL="C.UTF-8")
    command = [Path(sys.executable).with_name("ansible-playbook"), "site.yml", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return done.returncode, " ".join((done.stdout + done.stderr).split())


@pytest.mark.parametrize(
    "variables",
    [
        {},
        OFED,
        {"roce_dscp": "32", "roce_priority": "4", "roce_pfc": "no"},
        {"rdma_rails": ["ens1", {"interface": "ens2", "address": "10.1.0.1/24", "vlan": 5, "gateway": "10.1.0.254"}]},
        {"rdma_rails": ["eth0"], "rdma_allow_management_rail": True},
        {"slurm_version": "x", "rdma_rail_number": 3},
    ],
)
def test_a_sound_inventory_passes(variables):
    assert problems(variables) == []


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"rdma_fabric": "rocev2"}, "Did you mean `roce`"),
        ({"roce_priority": 4}, "`roce_dscp` 26 belongs to priority 3, but `roce_priority` is 4"),
        ({"roce_dscp": 106}, "not the ToS byte"),
        ({"roce_dscp": "many"}, "`roce_dscp` cannot be used"),
        ({"roce_dcsp": 24}, "Did you mean `roce_dscp`"),
        ({"rdma_min_rate_gbps": "50GB/s"}, "`rdma_min_rate_gbps` cannot be used: '50GB/s' is not a number"),
        ({"rdma_keep": ["mut"]}, "Did you mean `mtu`"),
        ({"rdma_keep": ["/etc/slurm/gres.conf"]}, "`slurm_enabled: false`"),
        ({"rdma_replace_files": "slurm.conf"}, "an absolute path"),
        ({"roce_mtu": 4096}, "only 2048"),
        ({**OFED, "rdma_driver_version": "5.4-3.1.0.0"}, "5.8 or later"),
        ({**OFED, "rdma_driver_version": 24.10}, "Put it in quotes"),
        ({**OFED, "rdma_driver_version": None}, "`rdma_driver_version` is not set"),
        ({**OFED, "rdma_driver_version": "5.8-6.0.4.2"}, "older than debian12"),
        ({**OFED, "rdma_driver_tarball": "https://example.org/a.tgz"}, "`rdma_driver_tarball_sha256`"),
        ({**OFED, "rdma_driver_installer_options": ["--force-fw-update"]}, "`rdma_driver_update_firmware`"),
        ({"gpu_driver_version": "580.95.05", "gpu_driver_gpudirect": "peermem"}, "`rdma_driver_kind` is inbox"),
        ({"rdma_rails": ["ens1f"]}, "interface ens1f, which it lacks Did you mean `ens1`"),
        ({"rdma_rails": ["ens1", "ens1"]}, "twice"),
        ({"rdma_rails": [{"interface": "ens1", "adress": "10.1.0.1/24"}]}, "Did you mean `address`"),
        ({"rdma_rails": [{"interface": "ens1", "address": "10.1.0.1"}]}, "prefix length"),
        ({"rdma_rails": [{"interface": "ens1", "address": "10.1.0.1/24", "gateway": "10.2.0.1"}]}, "outside"),
        ({"rdma_rails": [{"interface": "eth0", "vlan": 5}], "rdma_allow_management_rail": True}, "management"),
        ({"rdma_networks": ["0.0.0.0/0"]}, "everyone"),
        ({"rdma_address": "10.9.9.9"}, "`rdma_address` is 10.9.9.9"),
        ({"slurm_settings": {"Prolog": "/a\nSlurmUser=root"}}, "`slurm_settings`"),
        ({"slurm_partitions": [{"name": "a", "group": "compute", "options": {"MaxTime": 14400}}]}, "in quotes"),
        ({"slurm_partitions": [{"name": "a", "group": "comptue"}]}, "Did you mean `compute`"),
        ({"shared_folder_path": "/shared *(rw)"}, "`shared_folder_path`"),
        ({"firewall_extra_ports": ["tcp/99999"]}, "`firewall_extra_ports`"),
        ({"runtime_env": {"A B": "1"}}, "`runtime_env`"),
        ({"prometheus_enabled": True}, "needs `monitoring_enabled`"),
        ({**WATCHED, "prometheus_enabled": False, "grafana_enabled": True}, "needs `prometheus_enabled`"),
        ({**WATCHED, "monitoring_server": "gpu1"}, "Did you mean `gpu01`"),
        ({**WATCHED, "grafana_port": 9090}, "have the same port"),
        ({**WATCHED, "grafana_admin_password": "admin"}, "`grafana_admin_password` is too short"),
        ({**WATCHED, "monitoring_networks": ["0.0.0.0/0"]}, "which is everyone"),
        ({**WATCHED, "monitoring_textfile_folder": "/a b"}, "`monitoring_textfile_folder`"),
    ],
)
def test_a_contradiction_names_its_variable(variables, words):
    assert words in " | ".join(problems(variables))


def test_slurm_needs_one_controller():
    (problem,) = problems({}, {"compute": ["gpu01"]})
    assert "`controller` has no hosts" in problem and "slurm_enabled: false" in problem
    assert problems({"slurm_enabled": False}, {"compute": ["gpu01"]}) == []


@pytest.mark.parametrize(
    ("found", "variables", "words"),
    [
        ({"system": {"version": "11"}}, {}, "debian 11 is not supported"),
        ({"system": {"version": "13", "kernel": "6.12.1"}}, OFED, "there is no MLNX_OFED for debian13"),
        ({"system": {"distribution": "ubuntu", "version": "22.04"}}, {"runtime_verl": True}, "22.04 has 3.10"),
        ({"system": {"kernel": "6.10.1"}}, OFED, "`rdma_driver_kernels`"),
        ({"system": {"kernel": "6.10.1"}}, {**OFED, "rdma_driver_kernels": ["6.10"]}, None),
        ({"system": {"distribution": "rocky", "version": "9.4", "kernel": "5.14.0-427"}}, OFED, None),
        ({"ofed": True}, {}, "but it has an OFED"),
        ({"slurm": {"slurmd": True, "environment": {"SLURM_CONF": "/cm/slurm.conf"}}}, {}, "slurm_enabled: false"),
        ({"slurm": {"slurmd": True, "environment": {"PATH": "/cm/bin:/bin"}}}, REPLACING, "Slurm, from /cm/bin"),
        ({"slurm": {"slurmd": True}}, REPLACING, "has no slurm.conf here"),
        ({"slurm": {"slurmd": True, "busy": True, "conf_checksum": "0"}}, REPLACING, "jobs of the site's own Slurm"),
        ({"slurm": {"slurmd": True, "environment": {"PATH": "/cm/bin:/bin"}}}, {"slurm_enabled": False}, None),
        (pfc_on(4), KEPT, "keeps its PFC on priority 4, but `roce_dscp` 26 puts jobs on 3"),
        (pfc_on(4), {**KEPT, "roce_priority": 4, "roce_dscp": 32}, None),
        (pfc_on(4, dscp_map={"26": 4}), KEPT, None),
        (pfc_on(3, dscp_map={"26": 0}), KEPT, "puts jobs on 0"),
        (pfc_on(), KEPT, None),
        ({"listening_ports": [9100]}, WATCHED, "`node_exporter_enabled: false`"),
        ({"listening_ports": [9100]}, {**WATCHED, "node_exporter_enabled": False}, None),
        ({"listening_ports": [9100], "monitoring_in_place": ["node_exporter"]}, WATCHED, None),
        ({"foreign_grafana": True}, WATCHED, "`grafana_enabled: false`"),
        ({"cards_without_interface": 1}, {"rdma_rails": ["ens9"]}, None),
    ],
)
def test_a_host_is_checked_against_its_variables(found, variables, words):
    text = " | ".join(problems(variables, found=facts(**found)))
    assert words in text if words else text == ""


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=8) | st.sampled_from(["ens1", "10.1.0.1/24"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["interface", "hca", "address", "vlan", "gateway", "name", "url", "eos"]), inner
        )
    ),
    max_leaves=5,
)


@pytest.mark.parametrize("name", options())
def test_no_value_crashes_the_checks(name):
    @settings(max_examples=300 if name == "rdma_rails" else 12)
    @given(ANYTHING)
    def check(value):
        assert all(isinstance(problem, str) for problem in problems({name: value}))

    check()


def test_the_default_inventory_is_empty_and_says_what_to_do():
    code, output = playbook()
    assert code == 2 and "cp inventory/roce/hosts.yml inventory/hosts.yml" in output


@pytest.mark.parametrize("fabric", ["infiniband", "roce", "efa", "existing"])
def test_an_example_passes_every_check_that_needs_no_host(fabric):
    _, output = playbook("-i", f"inventory/{fabric}/hosts.yml")
    assert output.count("fatal: [") == 3 and "Nothing was changed" not in output and "fix:" not in output


def test_all_problems_are_reported_at_once_and_no_host_is_contacted(tmp_path):
    hosts = {"compute": {"hosts": {"gpu[01:40]": None}}}
    variables = {"rdma_fabric": "roce", "roce_priority": 5, **OFED, "rdma_driver_version": "5.4-1.0.3.0"}
    (tmp_path / "hosts.json").write_text(json.dumps({"all": {"vars": variables, "children": hosts}}))
    code, output = playbook("-i", tmp_path / "hosts.json", "--limit=gpu0*")
    assert code == 2 and output.count("fatal: [") == 1 and "3 problem(s)" in output
    assert "gpu01, gpu02, gpu03, gpu04 and 5 more: `rdma_driver_version` is 5.4-1.0.3.0" in output


@pytest.mark.parametrize("text", ["400G", "400 Gb/s", "400Gbps", "400GbE", "400"])
def test_a_rate_may_have_its_unit(text):
    settings, wrong = read_settings({"rdma_min_rate_gbps": text, "verify_min_bandwidth_gbps": text})
    assert (settings["rdma_min_rate_gbps"], settings["verify_min_bandwidth_gbps"], wrong) == (400, 400, {})


def test_errors_of_every_kind_take_one_run_and_a_few_lines_each():
    wrong = {"rdma_min_rate_gbps": "fast", "roce_mut": 9000, "rdma_driver_kind": "ofed", "roce_cnp_dscp": 99}
    wrong.update(roce_priority="four", roce_dscp=32)
    code, output = playbook("-i", "inventory/roce/hosts.yml", "-e", json.dumps(wrong))
    assert code == 2 and output.count("fix:") == 5 and "Validating" not in output and len(output) < 3500, output
    assert "`roce_priority` is 3" not in output


def test_the_health_variables_are_checked_with_the_rest():
    (problem,) = problems({"health_max_drained": "many"})
    assert "`health_max_drained`" in problem
