"""Run on Ray by test_against_stock.py: every transport returns, bit for bit, what VERL's own way returns."""

import contextlib
import itertools

import numpy as np
import ray
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from support.rewards import group_of

SENDERS = 3
SCORE = st.floats(width=32, allow_nan=False, allow_infinity=False)
EXTRA = st.dictionaries(st.text(), st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text())


@st.composite
def steps(draw):
    samples = draw(st.integers(1, 12))
    scores = draw(arrays(np.float32, (samples, *draw(st.sampled_from([(), (1,), (7,), (70_000,)]))), elements=SCORE))
    extras = draw(st.none() | st.lists(EXTRA, min_size=samples, max_size=samples))
    cuts = [0, *sorted(draw(st.lists(st.integers(0, samples), max_size=5))), samples]
    senders = st.integers(0, SENDERS - 1)
    shards = [(draw(senders), a, scores[a:b], extras and extras[a:b]) for a, b in itertools.pairwise(cuts)]
    return scores, extras, draw(st.permutations(shards))


@settings(max_examples=60, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck))
@given(steps())
def all_agree(groups, step):
    scores, extras, shards = step
    stock, *others = (group.gather(shards, scores.shape) for group in groups)
    assert (stock.scores.tobytes(), stock.extras) == (scores.tobytes(), dict(enumerate(extras or [])))
    for batch in others:
        assert (batch.scores.tobytes(), batch.extras) == (stock.scores.tobytes(), stock.extras)


if __name__ == "__main__":
    ray.init()
    ways = [("stock", {}), ("tcp", {}), ("ucx", {}), ("ucx", {"shared_memory": False}), ("collective", {})]
    with contextlib.ExitStack() as stack:
        all_agree([stack.enter_context(group_of(SENDERS, name, **options)) for name, options in ways])
    print("all agree")
