"""The circumstances under which a sign counts. `rules.py` names them."""

from __future__ import annotations

import bisect
import collections
import re
from collections.abc import Callable, Mapping
from functools import cached_property

from rdma_launch.diagnose.hosts import Hosts
from rdma_launch.diagnose.index import LogIndex, Match
from rdma_launch.diagnose.patterns import (
    ADAPTERS,
    BOOTSTRAP,
    CANCELLED,
    CHANNELS,
    COMMUNICATOR,
    CONNECTED,
    CRASHES,
    DIRECT_ADAPTER,
    ERRORS,
    EXITS,
    FAILED_CONNECTION,
    FAILED_TRANSFER,
    FAR_ADAPTER,
    FINISHED,
    HYDRA_EXIT,
    IGNORED,
    LINK_LOCAL_GID,
    LOST_A_NODE,
    MARKED_DEAD,
    NETWORK,
    NO_NETWORK,
    NO_WAY_OUT,
    NODE_IS_UP,
    OLD_BOOTSTRAP,
    RAY_IS_UP,
    RECEIVING,
    SLURM_ENDINGS,
    SOCKET_INTERFACES,
    TIMED_OUT_GROUP,
    TIMED_OUT_WORK,
    TIMEOUT,
    TRACEBACK,
    LogPattern,
)

_UNROUTED_GID = re.compile(r"fe80:|[0:]+$", re.IGNORECASE)
_UNROUTED_ADDRESS = re.compile(r"onnect to (?:172\.17\.0\.1<|192\.168\.122\.1<|169\.254\.|fe80:)")
# How far an exception's last line may stand below Python's note that it is ignored.
_IGNORED_LINES = 100
# Ranks rightly bring different sizes to these.
_UNEVEN = re.compile(r"ALLTOALL|COALESCED|^GATHER|^SCATTER")


class Case:
    """A job's story, once all of it is read."""

    def __init__(self, story: LogIndex, addresses: Mapping[str, str | None]) -> None:
        self.story = story
        self.hosts = Hosts(story, addresses)

    def unanswered(self, *wanted: LogPattern) -> list[Match]:
        """Those with no training step after them, and that Python did not ignore."""
        return [it for it in self.story.of(*wanted) if not it.steps_after and it not in self._ignored]

    @cached_property
    def _ignored(self) -> set[Match]:
        """Each of Python's notes excuses the next error of the same process, and no other."""
        notes = self.story.of(*IGNORED)
        errors = [it for it in self.story.of(*ERRORS) if it.sign not in CRASHES] if notes else []
        places: dict[object, list[int]] = collections.defaultdict(list)
        for error in errors:
            places[error.process] += error.places
        for of_process in places.values():
            of_process.sort()
        excused = {
            (note.source, following)
            for note in notes
            for place in note.places
            for index in [bisect.bisect_left(places[note.process], place)]
            for following in places[note.process][index : index + 1]
            if following - place <= _IGNORED_LINES
        }
        return {it for it in errors if all((it.source, place) in excused for place in it.places)}

    @cached_property
    def finished(self) -> bool:
        # The last step's line may come after the progress bar's end.
        ends = [it for it in self.story.of(*FINISHED) if it.steps_after < 2 and not self.began_anew_after(it)]
        return bool(ends) and not self.unanswered(HYDRA_EXIT)

    def began_anew_after(self, seen: Match) -> bool:
        """As after a requeue, or a test before the training. Ray's counts of repeats can come at any time."""
        starts = [it for it in self.story.of(BOOTSTRAP, *RAY_IS_UP) if not it.origin.repeats]
        return any(it.source is seen.source and it.places[-1] > seen.places[-1] for it in starts)

    @cached_property
    def errors(self) -> list[Match]:
        return self._before_teardown(*ERRORS, TIMEOUT, FAILED_TRANSFER, MARKED_DEAD)

    @cached_property
    def exits(self) -> list[Match]:
        return self._before_teardown(*EXITS)

    def _before_teardown(self, *wanted: LogPattern) -> list[Match]:
        cancels = [it for it in self.unanswered(CANCELLED)[:1] if not self.began_anew_after(it)]
        return [it for it in self.unanswered(*wanted) if not any(cancel.precedes(it) for cancel in cancels)]

    @cached_property
    def failed(self) -> bool:
        return bool(self.errors or self.exits or self.unanswered(*SLURM_ENDINGS)) and not self.finished

    @cached_property
    def link_layers(self) -> set[str]:
        listed = " ".join(it.fields["adapters"] for it in self.story.of(ADAPTERS))
        return set(re.findall(r":\d+/(IB|RoCE)", listed))

    @cached_property
    def on_sockets(self) -> bool:
        spans = [int(it.fields["nodes"]) for it in self.story.of(COMMUNICATOR)]
        chosen = self.story.of(NETWORK, SOCKET_INTERFACES, *CHANNELS)
        using = [it for it in chosen if is_socket(it.fields.get("network", "Socket"))]
        # NCCL may set sockets up as well, and then not use them.
        if all(it.sign is SOCKET_INTERFACES for it in using):
            with_adapters = {self.hosts.of(it) for it in self.story.of(ADAPTERS)}
            if len(using) < len(chosen) or with_adapters.issuperset(map(self.hosts.of, using)):
                return False
        between_nodes = any(it.sign in CHANNELS for it in using)
        if spans and max(spans) == 1 and not between_nodes:
            return False
        return bool(using) and (self.hosts.several or (between_nodes and self.hosts.count is None and not spans))

    @cached_property
    def with_gpudirect(self) -> set[str | None]:
        direct = [it for it in self.story.of(*CHANNELS) if "direct" in it.fields]
        return {self.hosts.of(it) for it in [*direct, *self.story.of(DIRECT_ADAPTER)]}

    @cached_property
    def direct_ways(self) -> set[LogPattern]:
        """Whether any host sends, and whether any receives, with GPUDirect."""
        return {it.sign for it in self.story.of(*CHANNELS) if "direct" in it.fields}

    @cached_property
    def with_far_adapter(self) -> set[str | None]:
        return {self.hosts.of(it) for it in self.story.of(FAR_ADAPTER)}

    @cached_property
    def virtual_interfaces(self) -> list[Match]:
        chosen = self.story.of(BOOTSTRAP, OLD_BOOTSTRAP, ADAPTERS)
        return [it for it in chosen if re.match(NO_WAY_OUT, it.fields["interface"] + ":")]

    @cached_property
    def bootstrap_networks(self) -> set[tuple[str, ...]]:
        """Their first 16 bits: logs show no masks."""
        addresses = [it.fields["address"] for it in self.story.of(BOOTSTRAP)]
        return {tuple(it.split(".")[:2]) for it in addresses if "." in it}

    @cached_property
    def silent_peers(self) -> set[str]:
        """Those that Ray gave up on, or that crashed, and that did not themselves complain of the fabric."""
        dead = {self.peer(it.fields["peer"]) for it in self.unanswered(MARKED_DEAD) if "peer" in it.fields}
        crashed = {self.hosts.of(it) for it in self.unanswered(*CRASHES)}
        complained = {self.hosts.of(it) for it in self.unanswered(FAILED_TRANSFER)}
        return {host for host in (dead | crashed) - complained if host}

    @cached_property
    def unanswering_peers(self) -> set[str]:
        return {self.peer(it.fields["peer"]) for it in self.unanswered(FAILED_TRANSFER) if "peer" in it.fields}

    @cached_property
    def parted_ranks(self) -> set[Match]:
        """Timeouts of one group at one sequence number, that name different work."""

        def work(it: Match) -> tuple[object, ...]:
            return it.origin.address, it.origin.rank, it.fields["rank"], it.fields["number"]

        groups = {work(it): it.fields["group"] for it in self.story.of(TIMED_OUT_GROUP)}
        at_number: dict[str, dict[tuple[str, str, str], Match]] = collections.defaultdict(dict)
        for it in self.story.of(TIMED_OUT_WORK):
            operation = it.fields["operation"]
            if not re.match("SEND|RECV", operation):
                # A group's own id differs between processes; its GUID does not.
                group = (it.fields.get("group") or groups.get(work(it), "")).rpartition("GUID ")[2]
                size = "" if _UNEVEN.search(operation) else it.fields.get("size", "")
                at_number[it.fields["number"]].setdefault((group, operation, size), it)
        return {
            sighting
            for kinds in at_number.values()
            for (group, *what), sighting in kinds.items()
            if any(what != other and (group == its or not group or not its) for its, *other in list(kinds)[:64])
        }

    def peer(self, address: str) -> str:
        return self.hosts.named(address) or address


Circumstance = Callable[[Case, Match], bool]


def is_socket(network: str) -> bool:
    return "socket" in network.lower()


def several_nodes(case: Case, _: Match) -> bool:
    """Or the logs do not tell."""
    return case.hosts.count != 1


def job_failed(case: Case, _: Match) -> bool:
    return case.failed


def a_traceback_follows(case: Case, seen: Match) -> bool:
    return any(seen.precedes(it) for it in case.unanswered(TRACEBACK))


def at_start(_: Case, seen: Match) -> bool:
    return not seen.source.steps or seen.source.steps[0] > seen.places[-1]


def on_sockets(case: Case, seen: Match) -> bool:
    return case.on_sockets and is_socket(seen.fields.get("network", "Socket"))


def no_network_was_found(case: Case, _: Match) -> bool:
    return bool(case.story.of(*NO_NETWORK))


def not_on_infiniband(case: Case, _: Match) -> bool:
    """There, every GID starts with fe80."""
    return case.link_layers != {"IB"}


def on_roce(case: Case, _: Match) -> bool:
    return case.link_layers == {"RoCE"}


def link_layers_are_mixed(case: Case, _: Match) -> bool:
    return len(case.link_layers) > 1


def status(number: int) -> Circumstance:
    return lambda _, seen: seen.fields["status"] == str(number)


def because(pattern: str) -> Circumstance:
    return lambda _, seen: bool(re.search(pattern, seen.fields["why"]))


def without(sign: LogPattern) -> Circumstance:
    return lambda case, _: not case.story.of(sign)


def is_an_error(_: Case, seen: Match) -> bool:
    return not seen.only_warned


def gid_is_not_routed(case: Case, seen: Match) -> bool:
    gids = [seen.fields[name] for name in ("gid", "peer_gid") if name in seen.fields]
    return any(map(_UNROUTED_GID.match, gids)) if gids else bool(case.story.of(LINK_LOCAL_GID))


def no_gid_is_shown(_: Case, seen: Match) -> bool:
    return "gid" not in seen.fields


def peer_is_alive(case: Case, seen: Match) -> bool:
    return "peer" not in seen.fields or case.peer(seen.fields["peer"]) not in case.silent_peers


def slurm_lost_a_node(case: Case, _: Match) -> bool:
    return bool(case.story.of(LOST_A_NODE))


def rdma_lost_it_too(case: Case, seen: Match) -> bool:
    return "peer" in seen.fields and case.peer(seen.fields["peer"]) in case.silent_peers & case.unanswering_peers


def a_transfer_failed(case: Case, _: Match) -> bool:
    return bool(case.unanswered(FAILED_TRANSFER, FAILED_CONNECTION))


def retries_were_used_up(case: Case, _: Match) -> bool:
    return any(it.fields["status"] == "12" and peer_is_alive(case, it) for it in case.unanswered(FAILED_TRANSFER))


def lacks_gpudirect(case: Case, seen: Match) -> bool:
    spans_nodes = case.hosts.several or (seen.sign is RECEIVING and not case.story.of(COMMUNICATOR))
    if (
        not spans_nodes
        or case.hosts.count == 1
        or case.on_sockets
        or is_socket(seen.fields["network"])
        or "direct" in seen.fields
    ):
        return False
    host = case.hosts.of(seen)
    if seen.sign not in CHANNELS:
        return host not in case.with_gpudirect
    # Sending through host memory is usual on some machines, and so is one far adapter.
    unusual = seen.sign in (RECEIVING, *case.direct_ways)
    return not case.direct_ways or (unusual and host not in case.with_gpudirect and host not in case.with_far_adapter)


def bootstrap_has_no_way_out(case: Case, seen: Match) -> bool:
    to_itself = "onnect to 127." in seen.text and case.hosts.several
    return bool(case.virtual_interfaces or to_itself or _UNROUTED_ADDRESS.search(seen.text))


def bootstrap_spans_networks(case: Case, seen: Match) -> bool:
    """No route at all, or hosts that chose addresses far apart. A peer that died shows as neither."""
    return "Network is unreachable" in seen.text or len(case.bootstrap_networks) > 1


def nccl_never_connected(case: Case, seen: Match) -> bool:
    return seen in case.virtual_interfaces and case.hosts.several and not case.story.of(CONNECTED, *CHANNELS)


def it_gave_up(case: Case, seen: Match) -> bool:
    """No later try got through before a process ended, and the head was not lost to a job that had already ended."""
    events = sorted(
        (place, it.sign.pattern, it.sign)
        for it in case.story.of(*RAY_IS_UP, *EXITS, TRACEBACK, CANCELLED)
        if it.source is seen.source
        for place in it.places
    )
    earlier = {sign for place, _, sign in events if place < seen.places[0]}
    if CANCELLED in earlier or ("may have been killed" in seen.text and earlier - {NODE_IS_UP}):
        return False
    following = next((sign for place, _, sign in events if place > seen.places[-1]), None)
    return "Error: " in seen.text or following not in RAY_IS_UP


def nothing_ran_yet(case: Case, _: Match) -> bool:
    return not any(source.steps for source in case.story.sources) and not case.story.of(BOOTSTRAP, NETWORK)


def ranks_parted(case: Case, seen: Match) -> bool:
    return seen in case.parted_ranks
