"""How the health check joins what the site runs already."""

import subprocess
import tempfile
from pathlib import Path

import pytest
from ansible_collections.rdma_launch.cluster.plugins.module_utils.health_hooks import chain, place_among_prologs
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils import health
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.slurm_conf import slurm_pairs, with_feature
from ansible_collections.rdma_launch.cluster.plugins.plugin_utils.variables import read_settings
from hypothesis import given, settings
from hypothesis import strategies as st


def program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def run(script):
    done = subprocess.run(["/bin/sh", "-c", script], env={}, capture_output=True, text=True)
    return done.returncode, done.stdout.split()


def test_the_sites_prologs_run_in_slurms_order_and_alone_decide(tmp_path):
    hook = program(tmp_path / "hook", "echo ours; exit 9")
    assert run(chain(None, True, hook)) == run(chain(None, False, hook)) == (0, ["ours"])
    assert run(chain(None, True, str(tmp_path / "removed"))) == (0, [])
    for name in ("10", "20", "30"):
        program(tmp_path / f"{name}.sh", f"echo {name}")
    assert run(chain(f"{tmp_path}/[0-9]*.sh", True, hook)) == (0, ["ours", "30", "20", "10"])
    failing = program(tmp_path / "20.sh", "exit 3")
    assert run(chain(f"{tmp_path}/*.sh", True, hook)) == (3, ["ours", "30"])
    assert run(chain(failing, False, hook)) == (3, ["ours"])


@settings(max_examples=30)
@given(st.text(" \t$`;&|<>(){}~#'!=%^é-a", min_size=1, max_size=8), st.booleans())
def test_a_programs_name_stays_text(name, prolog):
    with tempfile.TemporaryDirectory() as folder:
        assert run(chain(program(Path(folder, name), "echo theirs"), prolog, f"{folder}/none")) == (0, ["theirs"])


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("Prolog                  = {}/*", "rdma-launch-health"),
        ("Prolog[0]               = /one\nProlog[1]               = {}/[0-9]*.sh", "50-rdma-launch-health.sh"),
        ("Prolog                  = {}/prolog.sh", None),
        ("Prolog                  = {}/*/*", None),
        ("Prolog                  = (null)\nPrologSlurmctld         = {}/*", None),
    ],
)
def test_a_place_in_the_sites_folder_of_prologs(tmp_path, line, name):
    assert place_among_prologs(line.format(tmp_path)) == (name and str(tmp_path / name))


def test_the_sites_programs_and_schedule_are_kept():
    theirs = {"prolog": "site.sh", "HealthCheckProgram": "/usr/sbin/nhc", "HealthCheckInterval": 300}
    it, _ = read_settings({"slurm_settings": theirs})
    assert slurm_pairs(theirs, health.health_slurm_keys(it)) == [
        "Prolog=/opt/rdma-launch/slurm-prolog",
        "HealthCheckProgram=/opt/rdma-launch/slurm-health-check",
        "HealthCheckInterval=300",
    ]
    check, prolog = (file["content"] for file in health.health_scripts(it))
    assert "exec /usr/sbin/nhc" in check and "in /etc/slurm/site.sh;" in prolog
    assert health.health_needs_timer(it) and not health.health_needs_timer(read_settings({})[0])
    assert health.health_slurm_keys({**it, "health_enabled": False}) == {}


@pytest.mark.parametrize(
    "variables",
    [
        {"health_max_drained": "101%"},
        {"health_max_drained": -1},
        {"health_max_drained": 0.1},
        {"health_interval_s": 0},
        {"health_fault_s": 600},
        {"health_error_limits": {"../state": 1}},
        {"health_error_limits": {"symbol_error": "many"}},
        {"health_environment": {"A=B": "c"}},
        {"slurm_settings": {"Prolog": "/opt/rdma-launch/slurm-prolog"}},
    ],
)
def test_a_value_that_cannot_be_used_is_named(variables):
    (problem,) = health.health_problems(read_settings(variables)[0])
    assert f"`{next(iter(variables))}`" in problem.message


def test_the_fabric_stays_among_a_nodes_features():
    assert with_feature({}, "roce") == {"Features": "roce"}
    assert with_feature({"feature": "a100, roce", "Weight": 2}, "roce") == {"Features": "roce,a100", "Weight": 2}
