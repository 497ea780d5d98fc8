"""Our overrides, read back by Hydra's own parser."""

import math

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from rdma_launch.util.values import Place, Value
from rdma_launch.verl.overrides import literal, render
from support.texts import TEXT

PLACE = Place("test")


def hydra_reads(override):
    return OverridesParser.create().parse_override(str(override)).value()


def as_value(data):
    if isinstance(data, list):
        return Value([as_value(item) for item in data], PLACE)
    if isinstance(data, dict):
        return Value({key: as_value(item) for key, item in data.items()}, PLACE)
    return Value(data, PLACE, quoted=True)


@pytest.mark.parametrize(
    ("typed", "wanted"),
    [
        ("1e-6", 1e-6),
        ("512", 512),
        ("1_000", 1000),
        ("-.5", -0.5),
        (".inf", math.inf),
        ("007", "007"),
        ("'512'", "512"),
        ("True", True),
        ("off", "off"),
        ("4:00:00", "4:00:00"),
        ("~", None),
        ("'null'", "null"),
        ("a,b", "a,b"),
        ("range(1,3)", "range(1,3)"),
        ("[console, 1, {k: v}]", ["console", 1, {"k": "v"}]),
        ("{}", {}),
        ("${trainer.nnodes}", "${trainer.nnodes}"),
    ],
)
def test_types(load, typed, wanted):
    value = hydra_reads(load(f"name: x\nverl:\n  key: {typed}").verl["key"])
    assert (value, type(value)) == (wanted, type(wanted))


def test_prefixes_move_to_the_front(load):
    loaded = load("name: x\nverl:\n  a:\n    +b: {c: 1}\n    ++d: 2\n    ~e:\n")
    assert list(map(str, loaded.verl.values())) == ["+a.b.c=1", "++a.d=2", "~a.e"]


NESTED = st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(st.just("k"), inner), max_leaves=4)


@given(NESTED)
def test_any_text_arrives_as_typed(data):
    assert hydra_reads(f"key={render(as_value(data))}") == data


@given(st.text("0123456789_.eE+-", min_size=1, max_size=6))
def test_bare_text_is_a_number_with_that_value_or_stays_text(text):
    value = hydra_reads(f"key={render(Value(text, PLACE))}")
    assert value == (text if isinstance(value, str) else float(text))


@given(st.lists(st.sampled_from(["${a}", "${", "\\", "$", "}", "'", "/x"])).map("".join))
def test_our_own_paths_are_never_resolved(path):
    config = OmegaConf.create({"a": "resolved", "key": hydra_reads(f"key={render(literal(path))}")})
    assert config.key == path
