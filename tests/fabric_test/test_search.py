"""The search and its verdict, on a simulated rail of 400 Gb/s ports."""

import itertools
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdma_launch.fabric_test.blame import link_findings
from rdma_launch.fabric_test.result import Link, Result
from rdma_launch.fabric_test.search import Limits, Search, survey_rounds


def names(count):
    return [f"n{number}" for number in range(1, count + 1)]


def simulate(count, speed=lambda source, target, round: 1, full=False, seed=0, rate=400, min_gbps=100, default=True):
    """`speed` gives a link's share of the healthy figure, or None when it carries nothing."""
    noise = random.Random(seed)
    search, result = Search(names(count), full, Limits(min_gbps, hardware=True)), Result("rdma", names(count))

    def measure(source, target):
        share = speed(source, target, result.rounds)
        link = Link(result.rounds, source, target, 0, "mlx5_0:1", "mlx5_0:1", rate_gbps=rate)
        if share is None:
            link.problem = "rail-unreachable"
        else:
            link.gbps, link.latency_us = share * rate * noise.uniform(0.88, 0.98), noise.uniform(1.5, 5)
        return link

    while pairs := search.next_pairs():
        result.rounds += 1
        assert len({node for pair in pairs for node in pair}) == 2 * len(pairs), "a node is in two pairs at once"
        search.add_round([[measure(one, other), measure(other, one)] for one, other in pairs])
    assert all(search.tests.values()), "a node was never tested"
    result.findings = link_findings([search], default)
    return result


def faults(**shares):
    def speed(source, target, _):
        found = [shares[key] for key in (source, target, f"{source}_{target}", f"{target}_{source}") if key in shares]
        return None if None in found else min(found, default=1)

    return speed


def verdict(result):
    return {(it.id, *it.nodes, it.certain) for it in result.findings}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("shares", [[None], [0.5], [None, 0.7], [None, None], [0.3] * 40 + [None] * 60], ids=len)
def test_1024_nodes_in_at_most_4_rounds(seed, shares):
    bad = dict(zip(random.Random(seed).sample(names(1024), len(shares)), shares, strict=True))
    result = simulate(1024, faults(**bad), seed=seed)
    assert result.rounds <= 4
    assert verdict(result) == {("slow" if share else "rail-unreachable", node, True) for node, share in bad.items()}
    assert set(result.exclude) == set(bad)


def test_a_healthy_cluster_takes_one_round():
    result = simulate(1024)
    assert (result.rounds, result.findings) == (1, [])


def test_two_bad_nodes_that_meet_are_both_found():
    one, other = survey_rounds(names(1024), False)[0][7]
    assert set(simulate(1024, faults(**{one: None, other: 0.4})).exclude) == {one, other}


def test_a_bad_link_blames_neither_end():
    one, other = survey_rounds(names(1024), False)[0][7]
    result = simulate(1024, faults(**{f"{one}_{other}": 0.3}))
    assert (verdict(result), result.exclude) == ({("slow", one, other, True)}, []) and result.rounds <= 4


@pytest.mark.parametrize("count", [3, 4, 5, 32, 33])
def test_full_finds_any_bad_link(count):
    for one, other in random.Random(0).sample(list(itertools.combinations(names(count), 2)), 3):
        result = simulate(count, faults(**{f"{one}_{other}": None}), full=True)
        assert (verdict(result), result.exclude) == ({("rail-unreachable", one, other, True)}, [])
        assert result.rounds <= count + 2


@given(st.integers(2, 40))
def test_full_meets_every_pair_once(count):
    rounds = survey_rounds(names(count), True)
    met = sorted(sorted(pair) for pairs in rounds for pair in pairs)
    assert met == sorted(map(sorted, itertools.combinations(names(count), 2))) and len(rounds) <= count


@settings(max_examples=300)
@given(st.data(), st.integers(2, 40), st.booleans())
def test_no_healthy_node_is_blamed_and_no_dead_one_goes_unnamed(data, count, full):
    dead = data.draw(st.sets(st.sampled_from(names(count))))
    result = simulate(count, faults(**dict.fromkeys(dead)), full)
    assert set(result.exclude) <= dead <= {node for finding in result.findings for node in finding.nodes}
    assert full or result.rounds <= 4
    if 3 * len(dead) <= count:
        assert set(result.exclude) == dead


def test_two_nodes_cannot_tell():
    result = simulate(2, faults(n2=None))
    assert verdict(result) == {("rail-unreachable", "n1", "n2", False)} and result.exclude == []
    assert "cannot tell" in result.findings[0].message


def test_a_node_that_is_slow_one_way():
    assert simulate(16, lambda source, *_: 0.4 if source == "n5" else 1).exclude == ["n5"]


def test_a_cut_between_two_switches_blames_no_node():
    result = simulate(32, lambda source, target, _: 1 if (int(source[1:]) <= 16) == (int(target[1:]) <= 16) else None)
    (finding,) = result.findings
    assert "switches that they share" in finding.fix and not finding.certain and result.exclude == []


def test_one_lucky_pass_does_not_clear_a_node():
    assert simulate(32, faults(**{f"n20_n{it}": None for it in range(2, 33)})).exclude == ["n20"]


def test_a_node_that_fails_with_every_other_partner():
    result = simulate(16, faults(**{f"n1_n{it}": None for it in range(2, 17, 2)}), full=True)
    assert result.exclude == ["n1"] and len(result.findings) == 1


@pytest.mark.parametrize(("share", "said"), [(0.4, ("congestion", "info")), (None, ("intermittent", "warning"))])
def test_what_passes_later_is_no_error(share, said):
    result = simulate(32, lambda source, target, round: share if round == 1 and source == "n3" else 1)
    assert [(it.id, it.severity) for it in result.findings] == [said]


@pytest.mark.parametrize(
    ("options", "found"),
    [
        ({"rate": 100}, [("below-threshold", "warning")]),
        ({"rate": 100, "default": False}, [("below-threshold", "error")]),
        ({"speed": lambda *_: 0.5}, [("below-port-rate", "warning")]),
        ({"speed": lambda *_: 0.1}, [("below-threshold", "error"), ("below-port-rate", "warning")]),
    ],
)
def test_a_limit_that_all_miss_blames_no_node(options, found):
    result = simulate(32, **options)
    assert [(it.id, it.severity) for it in result.findings] == found and (result.rounds, result.exclude) == (1, [])


def test_a_slow_fabric_hides_no_dead_node():
    assert simulate(32, faults(n9=None), rate=25).exclude == ["n9"]


def test_the_threshold_catches_what_the_others_would_let_pass():
    assert simulate(32, faults(n9=0.88)).exclude == []
    (finding,) = simulate(32, faults(n9=0.88), min_gbps=350).findings
    assert finding.nodes == ("n9",) and "the threshold is 350" in finding.message
