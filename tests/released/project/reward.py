"""A reward that imports a module beside it. Its value tells which copy of that module ran."""

from base import BASE


def compute_score(solution_str, **_):
    return BASE + solution_str.split()[:4].count("yes") / 4
