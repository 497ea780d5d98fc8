import io
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from rdma_launch.kit import build_kit
from support.launcher import python

ADDED_MODULES = (
    "import sys; before = set(sys.modules); {}; print(*{{m.split('.')[0] for m in set(sys.modules) - before}})"
)
IN_THE_PROGRAM = "/(verl_plugin|reward)/|/torch_rank|/zmq_guard"


def test_what_runs_on_nodes_needs_only_the_standard_library(tmp_path):
    kit = build_kit()
    (tmp_path / "kit.zip").write_bytes(kit)
    names = [name for name in zipfile.ZipFile(io.BytesIO(kit)).namelist() if not name.endswith("__.py")]
    modules = [name[:-3].replace("/", ".") for name in names if not re.search(IN_THE_PROGRAM, name)]
    assert "rdma_launch.agent.agent" in modules
    code = f"import sys; sys.path.insert(0, 'kit.zip'); import {', '.join(modules)}"
    subprocess.run([sys.executable, "-I", "-S", "-c", code], cwd=tmp_path, check=True)


def test_a_job_runs_under_python_3_9(launcher):
    found = [shutil.which("python3.9"), *Path.home().glob(".pyenv/versions/3.9*/bin/python3.9")]
    working = [it for it in found if it and subprocess.run([it, "-V"], capture_output=True).returncode == 0]
    if not working:
        pytest.skip("needs python3.9, on the PATH or from `pyenv install 3.9`")
    code = "import sys; print('RESULT', list(sys.version_info[:2]))"
    interpreter = subprocess.check_output([working[0], "-c", "import sys; print(sys.executable)"], text=True).strip()
    launcher.job(command=python(code), runner="none", python=interpreter)
    assert launcher.submit("--local").printed() == [3, 9]


def test_the_launcher_imports_nothing_heavy():
    imports = "import rdma_launch.cli.main, rdma_launch.cli.follow, rdma_launch.job.submit, rdma_launch.job.checks"
    loaded = subprocess.check_output([sys.executable, "-c", ADDED_MODULES.format(imports)], text=True).split()
    assert "pydantic" in loaded
    assert not {"ray", "torch", "verl", "hydra"} & set(loaded)
