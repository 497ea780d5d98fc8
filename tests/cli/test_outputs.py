"""What the commands write: strict JSON, and never over a file of the user's."""

import ast
import json
import math
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.util import strict_json
from rdma_launch.util.files import write_json
from support.places import ROOT

ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=8,
)


def strictly(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture
def run(launcher):
    launcher.job(runner="none", command=["true"])
    return launcher.submit("--local")


@given(ANY_JSON)
def test_only_what_json_lacks_becomes_null(value):
    written = strict_json.dumps([value, math.nan, "NaN", Decimal("-Infinity")], default=float)
    assert strictly(written) == [value, None, "NaN", None]


def test_no_command_writes_json_in_another_way():
    sources = {path.name: ast.parse(path.read_bytes()) for path in ROOT.glob("launch/rdma_launch/cli/**/*.py")}
    calls = [(name, it) for name, tree in sources.items() for it in ast.walk(tree) if isinstance(it, ast.Call)]
    assert [name for name, it in calls if ast.unparse(it.func) in ("json.dumps", "json.dump")] == []


def test_a_run_that_diverged_is_shown_in_strict_json(launcher, run):
    # As 0.1.0 wrote them.
    (run.path / "metrics.jsonl").write_text('{"step": 1, "reward": Infinity, "step_time_s": NaN, "verl": {}}\n')
    assert strictly(launcher("status", "run", "--json").stdout)["reward"] is None
    assert strictly(launcher("status", "--json").stdout)["runs"][0]["reward"] is None
    assert strictly(launcher("report", "run", "--json").stdout)["runs"][0]["final_reward"] is None
    write_json(run.path / "any.json", {"rates": (1.5, -math.inf)})
    assert strictly((run.path / "any.json").read_text()) == {"rates": [1.5, None]}


@pytest.mark.parametrize("command", [["probe", "--save"], ["report", "run", "-o"]], ids=["probe", "report"])
def test_a_command_replaces_only_its_own_output(launcher, run, command):
    (launcher.folder / "index.html").write_text("<!doctype html><p>My own page")
    (launcher.folder / "link.json").symlink_to("job.yaml")
    for name in ("job.yaml", "index.html", "link.json", "run/run.json"):
        before = (launcher.folder / name).read_bytes()
        assert f"{name} exists, and is not" in launcher(*command, name, expect=2).stderr
        assert (launcher.folder / name).read_bytes() == before
    (launcher.folder / "out").touch()
    launcher(*command, "out")
    with open(launcher.folder / "out", "a") as file:
        file.write(" " * 3)
    launcher(*command, "out")
    assert not (launcher.folder / "out").read_text().endswith(" ")
