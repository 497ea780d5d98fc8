"""metrics.jsonl and validation.jsonl, through the supervisor's journal."""

import itertools
import json
import os
import shutil
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.run.folder import VERL_METRICS, RunFolder
from rdma_launch.run.metrics import last_step, read_validations, rewind
from rdma_launch.run.record import new_record, now
from rdma_launch.supervisor.recorder import RunRecorder
from rdma_launch.util.files import append_file, write_json
from rdma_launch.verl.metrics import describe, parse_step

ACCURACY = "val-core/gsm8k/acc/mean@1"


def line(step, data):
    return json.dumps({"step": step, "data": data}).encode()


def logged(step, reward=0.5, **more):
    return line(step, {"critic/score/mean": reward, **more})


def validated(step, score=0.1):
    return line(step, {ACCURACY: score})


def new_folder(path):
    folder = RunFolder(path)
    write_json(folder.record, new_record("test", "prefer"))
    return folder


@pytest.fixture
def folder(tmp_path):
    return new_folder(tmp_path / "run")


def attempt(folder, *lines, recovered=None, **notes):
    journal = RunRecorder(folder, None, nodes=1)
    journal.note(ready_at=now(), **notes)
    if recovered:
        journal.metrics(recovered, recovered=True)
    for it in lines:
        journal.metrics(it)
    return journal


def rows(path):
    lines = path.read_text().splitlines() if path.exists() else []
    return [json.loads(it, parse_constant=pytest.fail) for it in lines]


def steps_and_attempts(path):
    return [(row["step"], row["attempt"]) for row in rows(path)]


def four_steps():
    """With validation before training, and at every second step."""
    return [validated(0), logged(1), logged(2, **{ACCURACY: 0.2}), logged(3), logged(4, **{ACCURACY: 0.4})]


def test_each_step_stands_once_and_the_later_attempt_counts(folder):
    attempt(folder, *four_steps())
    attempt(folder)
    attempt(folder, validated(2, 0.25))
    assert steps_and_attempts(folder.validation) == [(0, 1), (2, 3), (4, 1)]
    attempt(folder, validated(2, 0.22), logged(3))
    assert steps_and_attempts(folder.metrics) == [(1, 1), (2, 1), (3, 4)]
    assert rows(folder.validation) == [
        {"step": 0, "scores": {ACCURACY: 0.1}, "attempt": 1},
        {"step": 2, "scores": {ACCURACY: 0.22}, "attempt": 4},
    ]


def test_supervised_training_validates_in_a_line_of_its_own(folder):
    attempt(folder, line(1, {"train/loss": 2.5}), line(1, {"val/loss": 2.75}), line(2, {"train/loss": 2.0}))
    assert [row["verl"] for row in rows(folder.metrics)] == [{"train/loss": 2.5}, {"train/loss": 2.0}]
    assert rows(folder.validation) == [{"step": 1, "scores": {"val/loss": 2.75}, "attempt": 1}]


def test_a_validation_that_several_nodes_print_stands_once(folder):
    journal = RunRecorder(folder, None, nodes=2)
    for node, it in itertools.product(["n1", "n2"], [validated(0), logged(1), validated(1), logged(2), validated(2)]):
        journal.printed_metrics(node, it if node == "n1" else it.replace(b"0.1", b"0.9"))
    assert [(row["step"], row["scores"][ACCURACY]) for row in rows(folder.validation)] == [(0, 0.1), (1, 0.1), (2, 0.1)]
    # A script's second training.
    for it in (validated(0, 0.7), logged(1, 0.6), validated(1, 0.8)):
        journal.printed_metrics("n1", it)
    assert [(row["step"], row["scores"][ACCURACY]) for row in rows(folder.validation)] == [(0, 0.7), (1, 0.8)]


EVENTS = st.lists(
    st.tuples(
        st.sampled_from(["step", "step", "step and validation", "validation", "validation, then step"])
        | st.sampled_from(["resume", "rewind", "second training"]),
        st.integers(0, 6),
    ),
    max_size=16,
)


@given(EVENTS, st.sampled_from([["file"], ["console"], ["file", "console"]]))
def test_both_files_follow_any_history(tmp_path_factory, events, loggers):
    folder = new_folder(tmp_path_factory.mktemp("run"))
    journal, reached, figures = attempt(folder), 0, itertools.count(1)
    steps, validations = {}, {}

    def log(data):
        for logger in loggers:
            text = line(reached, data)
            journal.metrics(text) if logger == "file" else journal.printed_metrics("n1", text)

    def drop_from(first):
        for table in (steps, validations):
            for step in [it for it in table if it >= first]:
                del table[step]

    # What this attempt has validated, and whether it has trained.
    done, trained = set(), False
    for kind, number in events:
        if kind in ("resume", "rewind"):
            reached = min(number, reached)
            if kind == "rewind":
                rewind(folder, reached, folder.path / "superseded")
                drop_from(reached + 1 if reached else 0)
            journal, done, trained = attempt(folder), set(), False
        elif kind == "second training":
            # Both loggers go back, one after the other, so only the result is compared.
            if trained and reached > 1:
                reached, figure = 1, next(figures)
                drop_from(1)
                steps[1], done = figure, set()
                log({"critic/score/mean": figure})
        elif kind == "validation":
            if reached not in done:
                validations[reached] = next(figures)
                done.add(reached)
                log({ACCURACY: validations[reached]})
        else:
            reached, figure, trained = reached + 1, next(figures), True
            drop_from(reached)
            steps[reached] = figure
            if kind != "step":
                validations[reached] = figure
                done.add(reached)
            if kind == "validation, then step":
                log({ACCURACY: figure})
            log({"critic/score/mean": figure, **({ACCURACY: figure} if kind == "step and validation" else {})})
        assert [(row["step"], row["reward"]) for row in rows(folder.metrics)] == sorted(steps.items())
        assert [(row["step"], row["scores"][ACCURACY]) for row in rows(folder.validation)] == sorted(
            validations.items()
        )


def test_a_checkpoints_own_copy_of_its_step_only_fills_a_gap(folder):
    attempt(folder, logged(1))
    for step in (1, 2):
        attempt(folder, recovered=logged(step))
    assert steps_and_attempts(folder.metrics) == [(1, 1), (2, 3)]


@pytest.mark.parametrize(
    ("earlier", "step", "counts"),
    [
        (None, 1, False),
        (None, 20, False),
        ({}, 20, False),
        ({"resumed_step": 20}, 20, False),
        ({"resumed_step": 1}, 1, False),
        ({}, 1, True),
        ({"resumed_step": 20}, 21, True),
        ({"checkpoint_step": 21}, 21, True),
    ],
)
def test_the_step_of_another_runs_checkpoint_is_not_this_runs(folder, earlier, step, counts):
    if earlier is not None:
        attempt(folder, **earlier)
    attempt(folder, logged(step + 1), recovered=logged(step))
    assert [row["step"] for row in rows(folder.metrics)] == ([step, step + 1] if counts else [step + 1])


def test_what_is_rewound_is_kept_aside_and_never_comes_back(folder, tmp_path):
    attempt(folder, *four_steps(), checkpoint_step=4)
    before = rows(folder.metrics)
    kept = RunFolder(tmp_path / "kept")
    rewind(folder, 4, kept.path)
    assert not kept.path.exists()
    rewind(folder, 2, kept.path)
    assert (rows(folder.metrics), rows(kept.metrics)) == (before[:2], before[2:])
    assert (steps_and_attempts(folder.validation), steps_and_attempts(kept.validation)) == ([(0, 1), (2, 1)], [(4, 1)])

    attempt(folder)
    attempt(folder, validated(2), recovered=logged(4))
    assert (rows(folder.metrics), steps_and_attempts(folder.validation)) == (before[:2], [(0, 1), (2, 3)])
    # That attempt saved step 3 and died. The first one's step 3 is of another model.
    attempt(folder, recovered=logged(3, 0.75))
    assert [row["reward"] for row in rows(folder.metrics)] == [0.5, 0.5, 0.75]


def test_the_supervisor_rewinds_to_the_start_before_its_program_runs(folder, tmp_path):
    attempt(folder, *four_steps())
    journal = attempt(folder)
    journal.log("n1", "output.log", b"")
    rewind(folder, 0, tmp_path / "kept")
    assert rows(folder.metrics) == rows(folder.validation) == []
    assert [row["step"] for row in rows(tmp_path / "kept/validation.jsonl")] == [0, 2, 4]
    journal.metrics(logged(1))
    attempt(folder, logged(2))
    assert (steps_and_attempts(folder.metrics), rows(folder.validation)) == ([(1, 2), (2, 3)], [])


@pytest.mark.parametrize("writes_before_the_cut", range(7))
def test_a_rewind_that_was_cut_off_can_be_repeated(folder, tmp_path, monkeypatch, writes_before_the_cut):
    attempt(folder, *four_steps())
    kept, writes, rename = RunFolder(tmp_path / "kept"), itertools.count(), os.replace

    def cut_off(*paths):
        if next(writes) == writes_before_the_cut:
            raise KeyboardInterrupt
        rename(*paths)

    monkeypatch.setattr(os, "replace", cut_off)
    with pytest.raises(KeyboardInterrupt):
        rewind(folder, 2, kept.path)
    rewind(folder, 2, kept.path)
    attempt(folder, validated(2))
    found = [[row["step"] for row in rows(it)] for run in (folder, kept) for it in (run.metrics, run.validation)]
    assert found == [[1, 2], [0, 2], [3, 4], [4]]


def test_a_run_without_validation_jsonl_has_its_validations_read_and_kept(folder, tmp_path):
    attempt(folder, *four_steps())
    folder.validation.unlink()
    assert [row["scores"][ACCURACY] for row in read_validations(folder)] == [0.1, 0.2, 0.4]
    rewind(folder, 2, tmp_path / "kept")
    assert steps_and_attempts(tmp_path / "kept/validation.jsonl") == [(4, 1)]


def test_a_run_whose_logs_were_deleted_keeps_its_steps(folder):
    attempt(folder, *four_steps())
    shutil.rmtree(folder.attempt(1))
    attempt(folder, validated(2), logged(3))
    assert steps_and_attempts(folder.metrics) == [(1, 1), (2, 1), (3, 2)]
    assert steps_and_attempts(folder.validation) == [(0, 1), (2, 2)]


def test_a_resume_holds_no_more_in_memory_after_many_steps_than_after_few(tmp_path):
    def peak_bytes(count):
        folder = new_folder(tmp_path / str(count))
        attempt(folder)
        lines = (logged(step, **{ACCURACY: 0.5}) + b"\n" for step in range(1, count + 1))
        append_file(folder.attempt(1) / VERL_METRICS, b"".join(lines))
        journal = attempt(folder)
        tracemalloc.start()
        try:
            journal.metrics(logged(count - 5), recovered=True)
            journal.metrics(validated(count - 5))
            journal.metrics(logged(count - 4))
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
            assert len(rows(folder.metrics)) == count - 4

    assert peak_bytes(2000) < peak_bytes(20) + 50_000


def test_a_half_written_line_is_passed_over(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 1, "reward": 0.5}\n{"step": 2, "rew')
    assert last_step(RunFolder(tmp_path))["step"] == 1


@pytest.mark.parametrize("text", ["NaN", "Infinity", "-Infinity", "1e999", "-1E+999", "9" * 400])
def test_a_figure_that_is_no_number_is_null(folder, text):
    attempt(folder, logged(1, "X", **{ACCURACY: "X", "nested": ["X"]}).replace(b'"X"', text.encode()))
    (step,), (validation,) = rows(folder.metrics), rows(folder.validation)
    assert (step["reward"], step["verl"]["nested"], validation["scores"]) == (None, [None], {ACCURACY: None})
    assert describe(step).endswith("reward NaN")


@pytest.mark.parametrize("transport", ["ucx", "tcp", "collective"])
def test_the_rewards_transport_is_named(transport):
    assert parse_step(logged(1, **{f"reward_transport/{transport}": 1}), 1)["reward_transport"] == transport


@given(st.integers(0, 10**6), st.floats(allow_nan=False, allow_infinity=False), st.binary(), st.data())
def test_only_whole_lines_are_steps(step, reward, noise, data):
    text = logged(step, reward)
    assert parse_step(text, 1)["reward"] == reward
    assert parse_step(text[: data.draw(st.integers(0, len(text) - 1))], 1) is None
    assert parse_step(noise, 1) is None
