import subprocess
import sys
from dataclasses import replace

import pytest

from rdma_launch.errors import LaunchError
from rdma_launch.job import resume
from rdma_launch.job.load import load_job
from rdma_launch.job.resolve import Target
from rdma_launch.job.resume_point import Request
from rdma_launch.job.reward_files import with_reward_copies
from rdma_launch.job.submit import prepare
from rdma_launch.run.folder import RunFolder
from rdma_launch.run.record import read_record
from rdma_launch.site_file import Site
from rdma_launch.util.files import write_json

KEY = "reward.custom_reward_function.path"
# As VERL loads it.
LOAD = """
import importlib.util, sys
spec = importlib.util.spec_from_file_location("custom", sys.argv[1])
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
print(module.score())
"""
FILES = {
    "rewards/main.py": """
import pathlib, sys
sys.path.insert(0, str(pathlib.Path(__file__).parent))
import beside, math
def score():
    from common.parts import part
    return ["old", beside.WORD, part(), math.floor(1.5), pathlib.Path(__file__).with_name("table.txt").read_text()]
""",
    "rewards/beside.py": "WORD = 'old'",
    "rewards/table.txt": "data",
    "rewards/unused.py": "",
    "common/__init__.py": "",
    "common/parts.py": "from . import deep\ndef part(): return deep.WORD",
    "common/deep.py": "WORD = 'old'",
}


@pytest.fixture
def run(tmp_path, load):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    loaded, folder = load(f"name: x\nverl: {{{KEY}: rewards/main.py}}"), RunFolder(tmp_path / "it's a run")
    with_reward_copies(loaded, folder, pytest.fail)
    folder.job.write_text(loaded.as_yaml())
    for name, text in FILES.items():
        (tmp_path / name).write_text(text.replace("old", "new"))
    return folder


def score_after_resume(run, *assignments):
    warnings = []
    loaded = replace(load_job(run.job, assignments), folder=run.path.parent)
    entry = with_reward_copies(loaded, run, warnings.append).verl[KEY].text
    return subprocess.check_output([sys.executable, "-c", LOAD, entry], cwd=run.path.parent, text=True), warnings


def test_edits_after_submit_do_not_reach_the_run(run):
    (run.path.parent / "common/deep.py").unlink()
    printed, warnings = score_after_resume(run)
    assert printed == "['old', 'old', 'old', 1, 'data']\n"
    assert len(warnings) == 1 and f"--set verl.{KEY}=rewards/main.py" in warnings[0]
    assert not list(run.path.rglob("unused.py"))


def test_naming_the_file_again_takes_it_anew(run):
    assert score_after_resume(run, f"verl.{KEY}=rewards/main.py") == ("['new', 'new', 'new', 1, 'data']\n", [])


def test_a_neighbour_does_not_hide_an_installed_module(tmp_path, load):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/reward.py").write_text("import json, near\ndef score(): return json.dumps(near.WORD)")
    (tmp_path / "sub/json.py").write_text("raise SystemExit(3)")
    (tmp_path / "sub/near.py").write_text("WORD = 'a'")
    copied = with_reward_copies(load(f"name: x\nverl: {{{KEY}: sub/reward.py}}"), RunFolder(tmp_path / "run"), print)
    assert subprocess.check_output([sys.executable, "-c", LOAD, copied.verl[KEY].text], text=True) == '"a"\n'


@pytest.mark.parametrize("path", ["absent.py", "pkg://a.b", "${a.b}/c.py"])
def test_what_is_no_file_here_is_left_alone(tmp_path, load, path):
    loaded = load(f"name: x\nverl: {{{KEY}: '{path}'}}")
    assert with_reward_copies(loaded, RunFolder(tmp_path / "run"), print).verl == loaded.verl


def as_0_1_0_wrote_it(entry):
    text = entry.read_text().replace("rdma_launch.verl_plugin.reward_copy", "rdma_launch.run.reward_copy")
    assert text != entry.read_text()
    entry.write_text(text)
    return text


def test_the_entry_of_an_earlier_release_runs_the_runs_copies(run):
    as_0_1_0_wrote_it(run.path / "reward/rdma_launch_entry.py")
    assert score_after_resume(run)[0] == "['old', 'old', 'old', 1, 'data']\n"


def test_a_resume_that_fails_puts_the_earlier_entry_back(tmp_path, load, monkeypatch):
    (tmp_path / "reward.py").touch()
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    folder, entry = RunFolder(tmp_path / "run"), tmp_path / "run/reward/rdma_launch_entry.py"
    loaded = load(f"name: x\ncpus_per_node: 1\nmemory: 1G\nverl: {{{KEY}: reward.py}}")
    prepare(folder, loaded, Target(Site(), site_chosen=True))
    write_json(folder.record, {**read_record(folder), "state": "failed"})
    before = as_0_1_0_wrote_it(entry)

    def refuse(*_):
        assert entry.read_text() != before
        raise LaunchError.of("Slurm refuses")

    monkeypatch.setattr(resume, "queue_again", refuse)
    with pytest.raises(LaunchError, match="Slurm refuses"):
        resume.resume(resume.plan_resume(folder, [], None, Request(), print), False, print)
    assert entry.read_text() == before
