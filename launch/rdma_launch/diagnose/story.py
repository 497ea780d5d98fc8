"""All that a job's logs said, in little memory: each kind of line once, with where it stood."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from rdma_launch.diagnose import signs
from rdma_launch.diagnose.origin import Origin, message_of, origin_of
from rdma_launch.diagnose.reading import Log
from rdma_launch.diagnose.sieve import COLOUR, Phrases, Sieve
from rdma_launch.diagnose.signs import Sign
from rdma_launch.secrecy import excerpt

# Copying a log can lose the escape character, or spell it out.
_ANY_COLOUR = re.compile(COLOUR.pattern + rb"|(?:\^\[|#033|\\x1b|\\u001b)?\[[0-9;]{1,9}m")
_LONGEST_LINE = 1500
_SHOWN_LENGTH = 500
# Of each sign, this many first sightings are kept, and as many of the newest.
_KEPT = 2048
_STEP = re.compile(rb"(?i)\b(?:(?:global_)?step|iter(?:ation)?|epoch)\W{0,9}\d")
_NO_STEP = re.compile(rb"(?i)error\b[: ]|exception|step:0 |\| *\d+/\d+ \[")
_STEP_RESULT = re.compile(rb"(?i)loss\W{1,5}\d|step:\d+ - ")
_STEP_WORDS = (b"loss", b"step:", b"Loss")
_STEPS_SOUGHT, _STEP_TRIES = 3, 12


@dataclass(eq=False)
class Source:
    name: str
    host: str | None
    index: int
    # The lines of an early training step, and of the last few.
    steps: list[int] = field(default_factory=list)
    lines_are_counted: bool = True


@dataclass(eq=False)
class Sighting:
    sign: Sign
    source: Source
    origin: Origin
    fields: dict[str, str]
    text: str
    only_warned: bool
    # Line numbers: the first few and the last.
    places: list[int] = field(default_factory=list)

    @property
    def order(self) -> tuple[int, int]:
        """By when it was first seen with no training step after it, or else last seen."""
        last_step = self.source.steps[-1] if self.source.steps else 0
        return self.source.index, next((place for place in self.places if place >= last_step), self.places[-1])

    @property
    def steps_after(self) -> int:
        return sum(step > self.places[-1] for step in self.source.steps)

    @property
    def process(self) -> Hashable:
        """As far as the labels tell. torch puts its own on some of a process's lines only."""
        return self.source, self.origin.address, self.origin.actor, self.origin.task

    def precedes(self, other: Sighting) -> bool:
        """Lines of different logs have no order."""
        return self.source is other.source and self.order < other.order


class Story:
    def __init__(self, wanted: Iterable[Sign]) -> None:
        self.sources: list[Source] = []
        self._with_phrase: dict[bytes, list[Sign]] = collections.defaultdict(list)
        for sign in dict.fromkeys(wanted):
            self._with_phrase[sign.phrase].append(sign)
        self._sieve = Sieve(Phrases(self._with_phrase))
        self._first: dict[Sign, dict[Hashable, Sighting]] = collections.defaultdict(dict)
        self._newest: dict[Sign, dict[Hashable, Sighting]] = collections.defaultdict(collections.OrderedDict)

    def read(self, log: Log) -> None:
        source = Source(log.name, log.host, len(self.sources))
        self.sources.append(source)
        self._sieve.forget_lines()
        number = 1
        for block in log.blocks():
            following = self._sieve.sift(block, number, self._parse)
            source.steps += [following - block.count(b"\n", at) for at in _steps_in(block)]
            del source.steps[1:-_STEPS_SOUGHT]
            number = following
        source.lines_are_counted = not log.flaw

    def of(self, *wanted: Sign) -> list[Sighting]:
        found = [it for sign in wanted for kept in (self._first, self._newest) for it in kept[sign].values()]
        return sorted(found, key=lambda it: it.order)

    def everything(self) -> list[Sighting]:
        return self.of(*self._first)

    def _parse(self, raw: bytes, phrases: Sequence[bytes]) -> list[list[int]]:
        all_places = []
        for line, in_line in _readable(raw, phrases):
            message = message_of(line)
            found = [(sign, it) for phrase in in_line for sign in self._with_phrase[phrase] if (it := sign.match(line))]
            if found and signs.QUOTED.search(message):
                found = [(sign, match) for sign, match in found if sign in signs.CONTEXT]
            if found:
                origin, warned = origin_of(line), bool(signs.ONLY_A_WARNING.search(line))
                all_places += [self._sighting(sign, match, origin, warned).places for sign, match in found]
        return all_places

    def _sighting(self, sign: Sign, match: re.Match[str], origin: Origin, warned: bool) -> Sighting:
        source, first, newest = self.sources[-1], self._first[sign], self._newest[sign]
        key = (source.index, origin, match.groups(), warned)
        if known := first.get(key) or newest.get(key):
            return known
        fields = {name: value for name, value in match.groupdict().items() if value is not None}
        sighting = Sighting(sign, source, origin, fields, _shown(match), warned)
        (first if len(first) < _KEPT else newest)[key] = sighting
        if len(newest) > _KEPT:
            del newest[next(iter(newest))]
        return sighting


def _readable(raw: bytes, phrases: Sequence[bytes]) -> Iterator[tuple[str, Sequence[bytes]]]:
    """A long line is cut to its prefixes and what lies around each phrase."""
    line = _ANY_COLOUR.sub(b"", raw).rstrip()
    if len(line) <= _LONGEST_LINE:
        yield line.decode(errors="replace"), phrases
        return
    lowered = line.lower()
    for phrase in phrases:
        start = lowered.find(phrase) - 300
        parts = [(0, _LONGEST_LINE)] if start < 200 else [(0, 150), (start, start + 1000)]
        yield " ... ".join(_part_of(line, *part) for part in parts), [phrase]


def _part_of(line: bytes, start: int, end: int) -> str:
    # As Latin-1, each byte is one character.
    around = line[max(start - 1, 0) : end + 1].decode("latin-1")
    first = min(start, 1)
    return excerpt(around, first, first + end - start).encode("latin-1").decode(errors="replace")


def _shown(match: re.Match[str]) -> str:
    line = match.string
    if len(line) > _SHOWN_LENGTH and match.start() > _SHOWN_LENGTH - 150:
        lead_in = excerpt(line, match.start() - 100, len(line))[: match.start() - len(line)]
        line = f"{excerpt(line, 0, 150)} ... {lead_in}{line[match.start() :]}"
    if len(line) > _SHOWN_LENGTH:
        line = f"{excerpt(line, 0, _SHOWN_LENGTH).rstrip()} ..."
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", line).strip()


def _steps_in(block: bytes) -> list[int]:
    """Where the block's last few training steps end. Each has other numbers, so the sieve would be slow for them."""
    for word in _STEP_WORDS:
        ends: list[int] = []
        end = len(block)
        for _ in range(_STEP_TRIES):
            at = block.rfind(word, 0, end)
            if at < 0 or len(ends) == _STEPS_SOUGHT:
                break
            end = max(block.rfind(b"\n", 0, at) + 1, at - 2000)
            line = block[end : at + 200].partition(b"\n")[0]
            if _STEP.search(line) and _STEP_RESULT.search(line) and not _NO_STEP.search(line):
                ends.append(at)
        if ends:
            return ends[::-1]
    return []
