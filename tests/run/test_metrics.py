import json

from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.metrics import MetricsWriter, describe, last_step, parse_step


def logged(step, reward=0.5):
    return json.dumps({"step": step, "data": {"critic/score/mean": reward}}).encode()


def test_each_step_stands_once_and_the_later_attempt_counts(tmp_path):
    folder = RunFolder(tmp_path)
    for attempt, steps in enumerate([[1, 2, 3, 4], [], [3]], 1):
        writer = MetricsWriter(folder, attempt)
        writer.add(b'{"step": 0, "data": {"val-core/acc": 0.1}}')
        for step in steps:
            writer.add(logged(step))
    rows = [json.loads(line) for line in folder.metrics.read_text().splitlines()]
    assert [(row["step"], row["attempt"]) for row in rows] == [(1, 1), (2, 1), (3, 3)]


def test_a_half_written_line_is_passed_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward": 0.5}\n{"step": 2, "rew')
    assert last_step(RunFolder(tmp_path))["step"] == 1


def test_a_reward_that_is_no_number_stays_valid_json():
    step = parse_step(logged(1, float("nan")), 1)
    assert step["reward"] is None and "NaN" in describe(step)


@given(st.integers(0, 10**6), st.floats(allow_nan=False, allow_infinity=False), st.binary(), st.data())
def test_only_whole_lines_are_steps(step, reward, noise, data):
    line = logged(step, reward)
    assert parse_step(line, 1)["reward"] == reward
    assert parse_step(line[: data.draw(st.integers(0, len(line) - 1))], 1) is None
    assert parse_step(noise, 1) is None
