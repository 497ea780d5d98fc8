"""The form of a rule."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass

from rdma_launch.diagnose.circumstances import Circumstance
from rdma_launch.diagnose.patterns import LogPattern

# Clues with one pattern share its sightings.
_sign = functools.cache(LogPattern)


class Weight(enum.IntEnum):
    """What a clue is worth beside others. The lowest comes first."""

    HARDWARE = enum.auto()  # Brings about errors of every kind.
    ROOT = enum.auto()  # Ends a job, and follows from nothing else.
    FOLLOWS = enum.auto()  # Ends a job, but is just as often the fallout of another fault.
    SLURM = enum.auto()  # Ends a job, whatever state it is in.
    SLOW = enum.auto()  # The job goes on, but badly.


class Clue:
    def __init__(
        self,
        sign: LogPattern | str,
        *circumstances: Circumstance,
        weight: Weight | None = None,
        says: str | None = None,
        lasts: bool = False,
        beside: str = "",
        unless: str = "",
    ) -> None:
        """A sign, or the makings of one, that counts under all `circumstances`. `weight` and `says` are the rule's
        unless given. One that `lasts` counts even if training went on after it."""
        self.sign = _sign(sign, beside, unless) if isinstance(sign, str) else sign
        self.circumstances, self.weight, self.says, self.lasts = circumstances, weight, says, lasts

    def given(self, *circumstances: Circumstance, weight: Weight | None = None, lasts: bool = False) -> Clue:
        return Clue(self.sign, *self.circumstances, *circumstances, weight=weight, lasts=lasts)


@dataclass(frozen=True, eq=False)
class Rule:
    cause: str
    weight: Weight
    clues: tuple[Clue, ...]
    # Causes that explain this one away.
    yields_to: tuple[str, ...] = ()
    # Lines that are shown with the evidence, and prove nothing alone.
    backed_by: tuple[LogPattern, ...] = ()
    # The host at fault is the one that a line names, not the one that printed it.
    blames_the_peer: bool = False
