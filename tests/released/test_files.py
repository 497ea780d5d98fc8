"""The job files, site files, defaults and inventories of a release's docs and examples still load."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from rdma_launch.job.load import load_job
from rdma_launch.site_file import load_site
from support.places import ROOT
from support.released import each_file


def dotted(mapping):
    """The names of the leaves."""
    for key, value in mapping.items():
        if isinstance(value, dict) and value:
            yield from (f"{key}.{below}" for below in dotted(value))
        else:
            yield key


@each_file("jobs/*.yaml")
def test_a_job_file_loads_whole_and_renders(launcher, file):
    # Without types, since YAML 1.1 takes 4:00:00 for a number.
    stated = yaml.load(file.read_text(), yaml.BaseLoader)
    loaded = load_job(file)
    for key in {"name", "nodes", "gpus_per_node", "rdma", "retries", "runner"} & set(stated):
        assert str(getattr(loaded.job, key)) == stated[key]
    assert {key.replace("+", "") for key in dotted(stated.get("verl", {}))} <= set(loaded.verl)
    script = launcher("render", shutil.copy(file, launcher.folder)).stdout
    assert f"#SBATCH --job-name={stated['name']}\n#SBATCH --nodes={stated.get('nodes', 1)}\n" in script


@each_file("sites/*.yaml")
def test_a_site_file_loads_whole(file):
    stated, site = json.loads(file.read_text()), dataclasses.asdict(load_site(file))
    del stated["format"]
    assert {key: site[key] for key in stated} == stated and site["unknown_keys"] == []


@each_file("defaults.yaml")
def test_a_users_defaults_reach_the_job(launcher, file):
    config = Path(launcher.env["XDG_CONFIG_HOME"], "rdma-launch")
    config.mkdir(parents=True)
    stated = yaml.safe_load(Path(shutil.copy(file, config)).read_text())
    script = launcher("render", launcher.job(command=["true"]), env={"SCRATCH": "/scratch/me"}).stdout
    assert all(f"#SBATCH --{key}={stated[key]}\n" in script for key in ("account", "partition"))
    assert "/scratch/me/runs/" in script


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the roles need ansible-core 2.19, and so Python 3.11")
@each_file("inventories/*.yml")
def test_an_inventory_passes_every_check_that_needs_no_host(file, tmp_path):
    """`false` stands in ssh's place, so each host fails, but only at its first module."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("ANSIBLE_")}
    env.update(ANSIBLE_SSH_EXECUTABLE="false", LC_ALL="C.UTF-8")
    command = [Path(sys.executable).with_name("ansible-playbook"), "site.yml", "-i", shutil.copy(file, tmp_path)]
    done = subprocess.run(command, cwd=ROOT, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    output = done.stdout + done.stderr
    assert output.count("module_stdout:") == output.count("fatal: [") == 3 and "fix:" not in output, output
