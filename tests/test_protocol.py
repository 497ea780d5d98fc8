"""The codec, for every kind of message that there is."""

import dataclasses
import json
import subprocess
import sys
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdma_launch import protocol
from rdma_launch.run.record import Record, new_record
from rdma_launch.util import strict_json
from support.launcher import python
from support.places import ROOT

MESSAGES = [
    it
    for it in vars(protocol).values()
    if isinstance(it, type) and issubclass(it, protocol.Message) and dataclasses.is_dataclass(it)
]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=4,
)


def values_of(kind):
    """Small ones, and built from the annotations as Python itself reads them."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is typing.Any:
        return JSON
    if origin is typing.Literal:
        return st.sampled_from(inner)
    if origin is dict:
        return st.dictionaries(st.text(max_size=3), values_of(inner[1]), max_size=2)
    if origin is list or ... in inner:
        return st.lists(values_of(inner[0]), max_size=2).map(origin)
    if origin is tuple:
        return st.tuples(*map(values_of, inner))
    if origin:
        return st.one_of(*map(values_of, inner))
    if hints := typing.get_type_hints(kind):
        return st.builds(kind, **{name: values_of(it) for name, it in hints.items()})
    return st.floats(allow_nan=False) if kind is float else st.builds(kind) if kind in MESSAGES else st.from_type(kind)


@pytest.mark.parametrize("kind", MESSAGES, ids=lambda it: it.__name__)
@settings(max_examples=8)
@given(data=st.data())
def test_a_message_arrives_as_it_was_sent_and_on_one_line(kind, data):
    message = data.draw(values_of(kind))
    (line,) = protocol.encode(message).splitlines()
    assert protocol.decode(json.loads(line)) == message


@pytest.mark.parametrize(
    "frame",
    [
        [],
        {},
        {"kind": "Unheard"},
        {"kind": "PlugInEvent"},
        {"kind": "Exited", "name": "program", "why": ""},
        {"kind": "Exited", "name": "program", "why": "", "code": "0"},
        {"kind": "QueuePairs", "pairs": [["a:1", 17]]},
    ],
)
def test_an_unknown_kind_and_a_wrong_field_are_refused(frame):
    with pytest.raises(ValueError):
        protocol.decode(frame)


@given(st.sampled_from(MESSAGES), st.data())
def test_any_json_gives_a_message_or_a_value_error(kind, data):
    frame = {"kind": kind.__name__, **{it.name: data.draw(JSON) for it in dataclasses.fields(kind)}}
    try:
        assert type(protocol.decode(frame)) is kind
    except strict_json.Misfit as misfit:
        assert misfit.path[1:].startswith(tuple(frame))


def test_a_record_keeps_the_keys_of_a_later_release():
    stored = {**new_record("a", "prefer"), "later": 1, "attempts": [{"number": 1, "later": [2]}]}
    assert strict_json.decode(Record, stored) == stored


def test_a_program_that_writes_into_the_events_file_trains_on_and_cannot_speak_for_its_agent(launcher):
    lines = ["not JSON", json.dumps({"kind": "Exited", "name": "program", "code": 3, "why": "forged"}), ""]
    code = f"import os; open(os.environ['{protocol.EVENTS_VARIABLE}'], 'a').write({chr(10).join(lines)!r})"
    launcher.job(command=python(code), runner="none")
    run = launcher.submit("--local")
    assert run.record["state"] == "completed" and run.job_log.count("is no event of the kit's") == 1


def test_mypy_finds_a_misspelt_field_of_any_message(tmp_path):
    """Once where it is sent, and once where it is read."""
    lines = ["from rdma_launch import protocol"]
    for name in (it.__name__ for it in MESSAGES):
        lines += [f"protocol.{name}(misspelt=1)", f"def on_{name}(it: protocol.{name}) -> object: return it.misspelt"]
    (tmp_path / "misspelt.py").write_text("\n".join(lines))
    command = [sys.executable, "-m", "mypy", f"--cache-dir={tmp_path}", "--follow-imports=silent"]
    said = subprocess.run([*command, tmp_path / "misspelt.py"], cwd=ROOT, capture_output=True, text=True).stdout
    faulted = {int(line.split(":")[1]) for line in said.splitlines() if "error:" in line and '"misspelt"' in line}
    assert len(MESSAGES) > 50 and faulted == set(range(2, len(lines) + 1))
