"""Which hosts a job had, and which of them printed a line."""

from __future__ import annotations

import collections
import re
from collections.abc import Mapping

from rdma_launch.diagnose.index import LogIndex, Match
from rdma_launch.diagnose.patterns import (
    ADAPTERS,
    BOOTSTRAP,
    COMMUNICATOR,
    CONNECTED,
    GPUS_PER_NODE,
    HEAD_ADDRESS,
    LOCAL_ADDRESS,
    NETWORK,
    NODE_COUNTS,
    NODE_LISTS,
    PLACED,
    RAISED_ON,
    STARTING,
    TASK_EXIT,
    TIMEOUT,
    TORCHRUN_EXIT,
)

_MOST_HOSTS = 65536
_USUAL_GPUS_PER_NODE = 8
# How far an exception's last line may stand below the line that says where Ray raised it.
_TRACEBACK_LINES = 300
_DRIVER = ""
# Other groups number their ranks anew. Before 2.3, torch names no group.
_RANK_IN_JOB = re.compile(r"\[(?:PG 0 (?:\(default_pg\) )?|PG ID \d+ PG GUID 0\(default_pg\) )?Rank (\d{1,6})\]")


class Hosts:
    def __init__(self, story: LogIndex, addresses: Mapping[str, str | None]) -> None:
        """`addresses` has each of the job's nodes, where a run's record tells them."""
        self._story, self._recorded = story, addresses
        # Addresses, srun's tasks and ranks, each with the hosts that it was seen on.
        self._names: dict[object, set[str]] = collections.defaultdict(set)
        self._listed = next((expand(it.fields["hosts"]) for it in story.of(*NODE_LISTS)), [])
        self._seen_in: dict[int, set[str]] = collections.defaultdict(set)
        self._raised, self._exits = story.of(RAISED_ON), story.of(TASK_EXIT, TORCHRUN_EXIT)
        self._timeouts = story.of(TIMEOUT)
        self._ranks = max((int(it.fields["ranks"]) for it in story.of(COMMUNICATOR, CONNECTED)), default=0)
        everything = story.everything()
        for sighting in everything:
            self._learn_from(sighting)
        self._learn_from_ray_start()
        self._names.update({address: {host} for host, address in addresses.items() if address})
        self.count = self._count(everything)

    @property
    def several(self) -> bool:
        return (self.count or 0) > 1

    @property
    def ranks_on_each(self) -> int:
        stated = [int(it.fields["gpus"]) for it in self._story.of(GPUS_PER_NODE)]
        return max([*stated, self._ranks // (self.count or 1) if self.several else 0]) or _USUAL_GPUS_PER_NODE

    def named(self, address: str) -> str | None:
        """Also from a name. An address that several hosts have, as a bridge's, names none."""
        if not is_address(address) and address != _DRIVER:
            return _short(address)
        return self._only(address)

    def of(self, sighting: Match) -> str | None:
        """Its name, or else its address."""
        origin, source = sighting.origin, sighting.source
        if not origin.host and "NVRM" not in sighting.text and (address := self._raised_on(sighting)):
            return self.named(address) or address
        if origin.address:
            by_record = self.named(origin.address) if self._recorded else None
            return by_record or (origin.host and _short(origin.host)) or self.named(origin.address) or origin.address
        if source.host or origin.host:
            return source.host or _short(origin.host or "")
        if origin.address == _DRIVER:
            return self._only(_DRIVER)
        return self._only(("task", origin.task)) or self._only(("rank", origin.rank))

    def guess(self, sighting: Match) -> str | None:
        """For a line that does not say where it comes from."""
        if host := self._of_rank(sighting.origin.rank) or self._sole_writer(sighting):
            return host
        said = _RANK_IN_JOB.search(sighting.text)
        return self._of_rank(int(said[1]) if said else None) or self._first_to_exit(sighting)

    def _learn_from(self, sighting: Match) -> None:
        origin, fields, sign = sighting.origin, sighting.fields, sighting.sign
        if sign is TASK_EXIT:
            self._names["task", int(fields["task"])].add(_short(fields["host"]))
        if not origin.host:
            return
        host = (origin.address is None and sighting.source.host) or _short(origin.host)
        self._seen_in[sighting.source.index].add(host)
        keys: list[object] = [origin.address, ("task", origin.task), ("rank", origin.rank)]
        if sign in (BOOTSTRAP, ADAPTERS):
            keys.append(fields["address"])
        elif sign in (COMMUNICATOR, CONNECTED) and int(fields["ranks"]) == self._ranks:
            keys.append(("rank", int(fields["rank"])))
        for key in keys:
            if key not in (None, ("task", None), ("rank", None)):
                self._names[key].add(host)

    def _learn_from_ray_start(self) -> None:
        """Hosts answer in the order in which they were started, unless several were started at once."""
        waiting: list[Match] = []
        for sighting in self._story.of(*STARTING, LOCAL_ADDRESS):
            if sighting.sign is not LOCAL_ADDRESS:
                waiting.append(sighting)
                continue
            # A head that is late does not answer in a worker's place.
            workers = [it for it in waiting if "head" not in it.fields]
            if len(candidates := workers or waiting) == 1 and not self._names.get(sighting.fields["address"]):
                self._names[sighting.fields["address"]].add(_short(candidates[0].fields["host"]))
            waiting = []
        heads = [self.named(it.fields["address"]) for it in self._story.of(HEAD_ADDRESS)]
        heads += [_short(it.fields["host"]) for it in self._story.of(*STARTING) if "head" in it.fields]
        if head := self._only(_DRIVER) or next(filter(None, [*heads, *self._listed[:1]]), None):
            self._names[_DRIVER] = {head}
            for sighting in self._story.of(HEAD_ADDRESS):
                if not self._names.get(sighting.fields["address"]):
                    self._names[sighting.fields["address"]] = {head}

    def _count(self, everything: list[Match]) -> int | None:
        """None where the logs do not tell."""
        story = self._story
        stated = [int(it.fields["nodes"]) for it in story.of(*NODE_COUNTS)]
        stated += [len(it) for it in (self._recorded, self._listed) if it]
        by_nccl = [int(it.fields["nodes"]) for it in story.of(COMMUNICATOR)]
        started = {_short(it.fields["host"]) for it in story.of(*STARTING)}
        heard = {it.origin.host for it in story.of(BOOTSTRAP, NETWORK) if it.origin.host}
        if stated:
            return max([*stated, *by_nccl, len(heard)])
        exited = {_short(it.fields["host"]) for it in self._exits}
        spoke = {_short(it.origin.host) for it in everything if it.origin.host}
        addresses = {it.origin.address for it in everything} - {None}
        most = max(
            [
                *(by_nccl or [self._count_by_ranks()]),
                len(started),
                len(spoke | exited),
                len(addresses),
                2 * any(addresses),
            ]
        )
        return most if most > 1 else None

    def _count_by_ranks(self) -> int:
        """For one node's log, where NCCL is too old to count nodes or did not get so far."""
        placed = [(int(it.fields["ranks"]), int(it.fields["gpu"])) for it in self._story.of(*PLACED)]
        if any(gpu >= _USUAL_GPUS_PER_NODE for _, gpu in placed):
            return 0
        return max((ranks // _USUAL_GPUS_PER_NODE for ranks, _ in placed), default=0)

    def _only(self, key: object) -> str | None:
        hosts = self._names.get(key, ())
        return next(iter(hosts)) if len(hosts) == 1 else None

    def _raised_on(self, sighting: Match) -> str | None:
        """A caller prints a worker's exception, below the worker's address."""
        place = sighting.order[1]
        exits = [at for it in self._exits if it.source is sighting.source for at in it.places if at < place]
        start = max([place - _TRACEBACK_LINES, *exits])
        above = [
            (at, it.fields["address"])
            for it in self._raised
            if it.source is sighting.source and it.origin[1:3] == sighting.origin[1:3]
            for at in it.places
            if start < at <= place
        ]
        return max(above)[1] if above else None

    def _of_rank(self, rank: int | None) -> str | None:
        if rank is None:
            return None
        # Launchers number ranks node by node.
        index = rank // self.ranks_on_each
        neighbours = range(index * self.ranks_on_each, (index + 1) * self.ranks_on_each)
        known = next(filter(None, (self._only(("rank", it)) for it in (rank, *neighbours))), None)
        return known or (self._listed[index] if index < len(self._listed) else None)

    def _sole_writer(self, sighting: Match) -> str | None:
        """One of several logs may be a single node's."""
        hosts = self._seen_in[sighting.source.index]
        return next(iter(hosts)) if len(hosts) == 1 and len(self._story.sources) > 1 else None

    def _first_to_exit(self, sighting: Match) -> str | None:
        """Under Ray, what exits is the driver, wherever the fault was."""
        if self._raised or self._story.of(HEAD_ADDRESS):
            return None
        first = next((it for it in self._exits if sighting.precedes(it)), None)
        # After a time-out, those that exit are the ones that waited.
        if not first or any(sighting.precedes(it) and it.precedes(first) for it in self._timeouts):
            return None
        return _short(first.fields["host"])


def is_address(text: str) -> bool:
    return ":" in text or bool(re.fullmatch(r"[\d.]+", text))


def expand(host_list: str) -> list[str]:
    """From `n[1-3,07],m7`, with no Slurm to ask."""
    hosts: list[str] = []
    for entry in re.findall(r"(?:[^,[\]]|\[[^]]*\])+", host_list):
        names = [""]
        for text, ranges in re.findall(r"([^[]+)|\[([^]]*)\]", entry):
            parts = [text] if text else _numbers(ranges)
            names = [name + part for name in names for part in parts[: _MOST_HOSTS // len(names)]] or names
        hosts += names[: _MOST_HOSTS - len(hosts)]
    return [_short(host) for host in hosts if host]


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", ranges):
        span = range(int(first), int(last or first) + 1)[: _MOST_HOSTS - len(numbers)]
        numbers += [str(number).zfill(len(first)) for number in span]
    return numbers


def _short(host: str) -> str:
    return host if is_address(host) else host.partition(".")[0]
