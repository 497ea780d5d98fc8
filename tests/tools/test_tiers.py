"""The end of `make test`, from reports that pytest itself wrote."""

import os
import subprocess
import sys

from support.places import ROOT
from tiers import summary, times

TESTS = """
import pytest
from support.needs import needs
def test_passes(): pass
@pytest.mark.parametrize("_", [1, 2])
def test_lacks(_): needs("ps", "strace")
"""


def test_a_missing_program_is_a_skip_with_its_command_and_in_ci_a_failure(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    env = {
        **os.environ,
        "PATH": str(tmp_path),
        "PYTHONPATH": str(ROOT / "tests"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    for tier, ci, chosen in [("some", "", "test"), ("none", "", "lacks"), ("ci", "true", "test")]:
        command = [sys.executable, "-m", "pytest", "-k", chosen, f"--junitxml={tier}.xml"]
        subprocess.run(command, cwd=tmp_path, env={**env, "CI": ci}, capture_output=True)
    assert summary([tmp_path / f"{it}.xml" for it in ("some", "none", "ci", "cut")]).splitlines() == [
        "test-some    1 passed, 2 skipped",
        "               2: needs ps, strace: sudo apt-get install procps strace",
        "test-none    not run (2 skipped)",
        "               2: needs ps, strace: sudo apt-get install procps strace",
        "test-ci      2 FAILED, 1 passed",
        "test-cut     DID NOT FINISH: see above",
    ]


def test_the_slowest_tests_come_first_and_a_tier_without_a_report_is_left_to_the_summary(tmp_path):
    cases = "".join(f'<testcase classname="tests.it" name="test_{it}" time="{it}.2"/>' for it in range(2, 12))
    (tmp_path / "some.xml").write_text(f'<testsuites><testsuite time="90.0">{cases}</testsuite></testsuites>')
    title, *slowest = times([tmp_path / "cut.xml", tmp_path / "some.xml"]).splitlines()
    assert title == "test-some    1.5 min"
    assert [line.strip() for line in slowest] == [f"{it} s tests.it::test_{it}" for it in range(11, 3, -1)]
