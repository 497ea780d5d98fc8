import os
import subprocess
import sys

import pytest

from rdma_launch.agent.environment import bytecode_variables

NO_WRITING = {"PYTHONDONTWRITEBYTECODE": "1"}


@pytest.fixture
def package(tmp_path, monkeypatch):
    (tmp_path / "site/large").mkdir(parents=True)
    (tmp_path / "site/large/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr("rdma_launch.agent.environment._LARGEST_FIRST", ("not_installed", "large"))
    return tmp_path / "site/large"


def load(package, env):
    subprocess.run([sys.executable, "-c", "import large"], cwd=package.parent, env=env, check=True)


def test_what_cannot_be_kept_in_the_environment_is_kept_on_the_node(package, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    load(package, {**NO_WRITING, **bytecode_variables(cache, NO_WRITING)})
    assert list(cache.rglob("large/*.pyc")) and not list(package.rglob("*.pyc"))
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write anywhere.
    assert bytecode_variables(cache, {})["PYTHONPYCACHEPREFIX"] == str(cache)


def test_python_is_left_alone_where_it_has_a_place_or_the_files(package, tmp_path):
    assert bytecode_variables(tmp_path, {}) == {}
    assert bytecode_variables(tmp_path, {**NO_WRITING, "PYTHONPYCACHEPREFIX": "/mine"}) == {}
    load(package, {})
    assert bytecode_variables(tmp_path, NO_WRITING) == {}
