import pytest
from hypothesis import given
from hypothesis import strategies as st

from rdma_launch.errors import InputError
from rdma_launch.job.sweep import grid, split_values
from rdma_launch.run.sweep import label_of


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-6, 3e-6", ["1e-6", "3e-6"]),
        ("[a,b],[c]", ["[a,b]", "[c]"]),
        ("{a: [1,2]},null", ["{a: [1,2]}", "null"]),
        ("'a,b',\"c,]\",d", ["'a,b'", '"c,]"', "d"]),
        ("it's,Bob's", ["it's", "Bob's"]),
        (r"a\,b,c", ["a,b", "c"]),
    ],
)
def test_values_are_split_at_outer_commas(text, values):
    assert split_values(text) == values


@given(st.lists(st.text("ab,.=$\n", min_size=1), min_size=1))
def test_escaped_commas_survive(values):
    assert split_values(",".join(value.replace(",", "\\,") for value in values)) == values


def test_the_grid_has_every_combination():
    assert grid([]) == [{}]
    assert [list(point.values()) for point in grid(["nodes=1,2", "env.A='x,y',z"])] == [
        ["1", "x,y"],
        ["1", "z"],
        ["2", "x,y"],
        ["2", "z"],
    ]


@pytest.mark.parametrize(
    ("axes", "words"),
    [
        (["nodes"], "missing"),
        (["nodes=1,,2"], "missing"),
        (["=1"], "missing"),
        (["nodes=1", "nodes=2"], "twice"),
        ([f"env.V{number}=0,1,2,3,4,5,6,7,8,9" for number in range(12)], "1000000000000 points"),
    ],
)
def test_a_bad_sweep(axes, words):
    with pytest.raises(InputError, match=words):
        grid(axes)


def test_labels_keep_enough_of_each_key():
    values = {"verl.actor.optim.lr": "1", "verl.critic.optim.lr": "2", "verl.rollout.n": "4", "nodes": "8"}
    assert label_of(values) == "actor.optim.lr=1,critic.optim.lr=2,n=4,nodes=8"
