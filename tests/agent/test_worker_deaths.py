"""When deaths of Ray's workers count. test_ray_locally.py has them from real Ray."""

import time

import pytest

from rdma_launch.agent.ray.daemons import WorkerDeaths
from rdma_launch.plan import Plan
from rdma_launch.supervisor.watchdog import StepTimer

LATE = "[2026-01-01 E 1 1] (raylet) worker_pool.cc:1: Some workers of the worker process(7) have not registered. "
DEAD = LATE + "The process is dead, probably it crashed during start.\n"
SLOW = LATE + "The process is still alive, probably it's hanging during start.\n"


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


@pytest.fixture
def after(tmp_path, clock):
    deaths = WorkerDeaths(tmp_path, {})

    def raylet_says(seconds, text):
        clock[0] += seconds
        with (tmp_path / "raylet.out").open("a") as log:
            log.write(text)
        return deaths.check()

    return raylet_says


@pytest.mark.parametrize(
    ("printed", "words"),
    [
        ("bash: line 1: exec: uv: not found\n", "bash: line 1: exec: uv: not found"),
        ('Traceback (most recent call last):\n  File "x"\nImportError: libz.so\n', "ImportError: libz.so"),
        ("[C 1 1] core.cc:1:  Check failed: !id.empty() \n*** StackTrace\nlib.so(+0x1)\n", "Check failed: !id.empty()"),
        ("", "they printed nothing"),
    ],
)
def test_the_third_round_of_deaths_gives_what_the_workers_printed(after, tmp_path, printed, words):
    (tmp_path / "raylet.err").write_text(printed + DEAD)
    assert [after(60, DEAD) for _ in range(3)] == [None, None, f"Ray's workers keep dying as they start: {words}"]


def test_many_that_die_together_are_one_round_and_slow_ones_are_none(after):
    assert not any(after(1, DEAD * 8) for _ in range(20))
    assert not any(after(60, SLOW) for _ in range(10))


def test_deaths_do_not_count_while_other_workers_come_up(after, tmp_path):
    for number in range(10):
        (tmp_path / f"worker-{number}.out").write_text(":job_id:01000000\n")
        assert after(60, DEAD) is None


def test_a_job_that_steps_at_its_own_pace_can_do_without_them(clock):
    pace = StepTimer(Plan("test", "/run", "/job", ["true"]))
    assert not pace.still_steps(180)
    for _ in range(2):
        pace.note_step()
        clock[0] += 600
    assert pace.still_steps(180)
    clock[0] += 3000
    assert not pace.still_steps(180)
