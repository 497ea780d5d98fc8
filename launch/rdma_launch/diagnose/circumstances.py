"""What a job's logs say as a whole, and the test of each circumstance that `causes.When` names."""

from __future__ import annotations

import bisect
import collections
import re
from collections.abc import Callable, Mapping
from functools import cached_property

from rdma_launch import causes
from rdma_launch.causes import LogPattern, When
from rdma_launch.diagnose import patterns
from rdma_launch.diagnose.hosts import Hosts
from rdma_launch.diagnose.index import LogIndex, Match

_UNROUTED_GID = re.compile(r"fe80:|[0:]+$", re.IGNORECASE)
_UNROUTED_ADDRESS = re.compile(r"onnect to (?:172\.17\.0\.1<|192\.168\.122\.1<|169\.254\.|fe80:)")
_BAD_GID_ERROR = re.compile("Invalid argument|No data available|No such device|Cannot assign")
# How far an exception's last line may stand below Python's note that it is ignored.
_IGNORED_LINES = 100
# Ranks rightly bring different sizes to these.
_UNEVEN = re.compile(r"ALLTOALL|COALESCED|^GATHER|^SCATTER")


class Case:
    """Holds what follows from all of a job's logs. Each fact is worked out when it is first asked for."""

    def __init__(self, logs: LogIndex, addresses: Mapping[str, str | None]) -> None:
        self.logs = logs
        self.hosts = Hosts(logs, addresses)

    def unanswered(self, *wanted: LogPattern) -> list[Match]:
        """Return the matches that no training step follows, and that Python did not ignore."""
        return [it for it in self.logs.of(*wanted) if not it.steps_after and it not in self._ignored]

    @cached_property
    def _ignored(self) -> set[Match]:
        """Return the errors that Python ignored. Each of its notes excuses the same process's next error only."""
        notes = self.logs.of(*patterns.IGNORED)
        errors = [it for it in self.logs.of(*patterns.ERRORS) if it.pattern not in patterns.CRASHES] if notes else []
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
        ends = [it for it in self.logs.of(*patterns.FINISHED) if it.steps_after < 2 and not self.began_anew_after(it)]
        return bool(ends) and not self.unanswered(patterns.HYDRA_EXIT)

    def began_anew_after(self, match: Match) -> bool:
        """Say whether the job started again after the line, as after a requeue or a test before the training."""
        # Ray's counts of repeats can come at any time.
        starts = [it for it in self.logs.of(causes.BOOTSTRAP, *patterns.RAY_IS_UP) if not it.origin.repeats]
        return any(it.source is match.source and it.places[-1] > match.places[-1] for it in starts)

    @cached_property
    def errors(self) -> list[Match]:
        return self._before_teardown(*patterns.ERRORS, patterns.TIMEOUT, causes.FAILED_TRANSFER, causes.MARKED_DEAD)

    @cached_property
    def exits(self) -> list[Match]:
        return self._before_teardown(*patterns.EXITS)

    def _before_teardown(self, *wanted: LogPattern) -> list[Match]:
        cancels = [it for it in self.unanswered(patterns.CANCELLED)[:1] if not self.began_anew_after(it)]
        return [it for it in self.unanswered(*wanted) if not any(cancel.precedes(it) for cancel in cancels)]

    @cached_property
    def failed(self) -> bool:
        return bool(self.errors or self.exits or self.unanswered(*patterns.SLURM_ENDINGS)) and not self.finished

    @cached_property
    def link_layers(self) -> set[str]:
        listed = " ".join(it.fields["adapters"] for it in self.logs.of(causes.ADAPTERS))
        return set(re.findall(r":\d+/(IB|RoCE)", listed))

    @cached_property
    def on_sockets(self) -> bool:
        spans = [int(it.fields["nodes"]) for it in self.logs.of(patterns.COMMUNICATOR)]
        chosen = self.logs.of(causes.NETWORK, causes.SOCKET_INTERFACES, *causes.CHANNELS)
        using = [it for it in chosen if _is_socket(it.fields.get("network", "Socket"))]
        # NCCL may set sockets up as well, and then not use them.
        if all(it.pattern == causes.SOCKET_INTERFACES for it in using):
            with_adapters = {self.hosts.of(it) for it in self.logs.of(causes.ADAPTERS)}
            if len(using) < len(chosen) or with_adapters.issuperset(map(self.hosts.of, using)):
                return False
        between_nodes = any(it.pattern in causes.CHANNELS for it in using)
        if spans and max(spans) == 1 and not between_nodes:
            return False
        return bool(using) and (self.hosts.several or (between_nodes and self.hosts.count is None and not spans))

    @cached_property
    def with_gpudirect(self) -> set[str | None]:
        direct = [it for it in self.logs.of(*causes.CHANNELS) if "direct" in it.fields]
        return {self.hosts.of(it) for it in [*direct, *self.logs.of(patterns.DIRECT_ADAPTER)]}

    @cached_property
    def direct_ways(self) -> set[LogPattern]:
        """Return the directions, of sending and receiving, in which any host uses GPUDirect."""
        return {it.pattern for it in self.logs.of(*causes.CHANNELS) if "direct" in it.fields}

    @cached_property
    def with_far_adapter(self) -> set[str | None]:
        return {self.hosts.of(it) for it in self.logs.of(patterns.FAR_ADAPTER)}

    @cached_property
    def virtual_interfaces(self) -> list[Match]:
        chosen = self.logs.of(causes.BOOTSTRAP, patterns.OLD_BOOTSTRAP, causes.ADAPTERS)
        return [it for it in chosen if re.match(causes.NO_WAY_OUT, it.fields["interface"] + ":")]

    @cached_property
    def bootstrap_networks(self) -> set[tuple[str, ...]]:
        """Return the first 16 bits of each address of NCCL's set-up, since logs show no masks."""
        addresses = [it.fields["address"] for it in self.logs.of(causes.BOOTSTRAP)]
        return {tuple(it.split(".")[:2]) for it in addresses if "." in it}

    @cached_property
    def silent_peers(self) -> set[str]:
        """Return the hosts that Ray gave up on or that crashed, unless they complained of the fabric."""
        dead = {self.peer(it.fields["peer"]) for it in self.unanswered(causes.MARKED_DEAD) if "peer" in it.fields}
        crashed = {self.hosts.of(it) for it in self.unanswered(*patterns.CRASHES)}
        complained = {self.hosts.of(it) for it in self.unanswered(causes.FAILED_TRANSFER)}
        return {host for host in (dead | crashed) - complained if host}

    @cached_property
    def unanswering_peers(self) -> set[str]:
        return {self.peer(it.fields["peer"]) for it in self.unanswered(causes.FAILED_TRANSFER) if "peer" in it.fields}

    @cached_property
    def parted_ranks(self) -> set[Match]:
        """Return the time-outs of one group at one sequence number that name different work."""

        def work(it: Match) -> tuple[object, ...]:
            return it.origin.address, it.origin.rank, it.fields["rank"], it.fields["number"]

        groups = {work(it): it.fields["group"] for it in self.logs.of(patterns.TIMED_OUT_GROUP)}
        at_number: dict[str, dict[tuple[str, str, str], Match]] = collections.defaultdict(dict)
        for it in self.logs.of(causes.TIMED_OUT_WORK):
            operation = it.fields["operation"]
            if not re.match("SEND|RECV", operation):
                # A group's own id differs between processes; its GUID does not.
                group = (it.fields.get("group") or groups.get(work(it), "")).rpartition("GUID ")[2]
                size = "" if _UNEVEN.search(operation) else it.fields.get("size", "")
                at_number[it.fields["number"]].setdefault((group, operation, size), it)
        return {
            match
            for kinds in at_number.values()
            for (group, *what), match in kinds.items()
            if any(what != other and (group == its or not group or not its) for its, *other in list(kinds)[:64])
        }

    def peer(self, address: str) -> str:
        """Return the name of the host with this address, or else the address."""
        return self.hosts.named(address) or address


def _is_socket(network: str) -> bool:
    return "socket" in network.lower()


def _gid_is_not_routed(case: Case, match: Match) -> bool:
    gids = [match.fields[name] for name in ("gid", "peer_gid") if name in match.fields]
    return any(map(_UNROUTED_GID.match, gids)) if gids else bool(case.logs.of(causes.LINK_LOCAL_GID))


def _peer_is_alive(case: Case, match: Match) -> bool:
    return "peer" not in match.fields or case.peer(match.fields["peer"]) not in case.silent_peers


def _rdma_lost_the_peer(case: Case, match: Match) -> bool:
    return "peer" in match.fields and case.peer(match.fields["peer"]) in case.silent_peers & case.unanswering_peers


def _retries_were_used_up(case: Case, _: Match) -> bool:
    failed = case.unanswered(causes.FAILED_TRANSFER)
    return any(it.fields["status"] == "12" and _peer_is_alive(case, it) for it in failed)


def _lacks_gpudirect(case: Case, match: Match) -> bool:
    spans_nodes = case.hosts.several or (match.pattern == causes.RECEIVING and not case.logs.of(patterns.COMMUNICATOR))
    if (
        not spans_nodes
        or case.hosts.count == 1
        or case.on_sockets
        or _is_socket(match.fields["network"])
        or "direct" in match.fields
    ):
        return False
    host = case.hosts.of(match)
    if match.pattern not in causes.CHANNELS:
        return host not in case.with_gpudirect
    # Sending through host memory is usual on some machines, and so is one far adapter.
    unusual = match.pattern in (causes.RECEIVING, *case.direct_ways)
    return not case.direct_ways or (unusual and host not in case.with_gpudirect and host not in case.with_far_adapter)


def _bootstrap_has_no_way_out(case: Case, match: Match) -> bool:
    to_itself = "onnect to 127." in match.text and case.hosts.several
    return bool(case.virtual_interfaces or to_itself or _UNROUTED_ADDRESS.search(match.text))


def _bootstrap_spans_networks(case: Case, match: Match) -> bool:
    return "Network is unreachable" in match.text or len(case.bootstrap_networks) > 1


def _nccl_never_connected(case: Case, match: Match) -> bool:
    could_not = match in case.virtual_interfaces and case.hosts.several
    return could_not and not case.logs.of(patterns.CONNECTED, *causes.CHANNELS)


def _ray_gave_up(case: Case, match: Match) -> bool:
    """Say whether no later try got through before a process ended, unless the job had ended already."""
    events = sorted(
        (place, it.pattern)
        for it in case.logs.of(*patterns.RAY_IS_UP, *patterns.EXITS, patterns.TRACEBACK, patterns.CANCELLED)
        if it.source is match.source
        for place in it.places
    )
    earlier = {pattern for place, pattern in events if place < match.places[0]}
    if patterns.CANCELLED in earlier or ("may have been killed" in match.text and earlier - {patterns.NODE_IS_UP}):
        return False
    following = next((pattern for place, pattern in events if place > match.places[-1]), None)
    return "Error: " in match.text or following not in patterns.RAY_IS_UP


def _nothing_ran_yet(case: Case, _: Match) -> bool:
    return not any(source.steps for source in case.logs.sources) and not case.logs.of(causes.BOOTSTRAP, causes.NETWORK)


TESTS: dict[When, Callable[[Case, Match], bool]] = {
    When.AT_START: lambda _, match: not match.source.steps or match.source.steps[0] > match.places[-1],
    When.NOTHING_RAN_YET: _nothing_ran_yet,
    When.JOB_FAILED: lambda case, _: case.failed,
    When.SEVERAL_NODES: lambda case, _: case.hosts.count != 1,
    When.IS_AN_ERROR: lambda _, match: not match.only_warned,
    When.TRACEBACK_FOLLOWS: lambda case, match: any(map(match.precedes, case.unanswered(patterns.TRACEBACK))),
    When.RAY_GAVE_UP: _ray_gave_up,
    When.ON_SOCKETS: lambda case, match: case.on_sockets and _is_socket(match.fields.get("network", "Socket")),
    When.NO_NETWORK_FOUND: lambda case, _: bool(case.logs.of(*causes.NO_NETWORK)),
    When.ON_ROCE: lambda case, _: case.link_layers == {"RoCE"},
    When.NOT_ON_INFINIBAND: lambda case, _: case.link_layers != {"IB"},
    When.MIXED_LINK_LAYERS: lambda case, _: len(case.link_layers) > 1,
    When.LACKS_GPUDIRECT: _lacks_gpudirect,
    When.GID_NOT_ROUTED: _gid_is_not_routed,
    When.NO_GID_SHOWN: lambda _, match: "gid" not in match.fields,
    When.BAD_GID_ERROR: lambda _, match: bool(_BAD_GID_ERROR.search(match.fields["why"])),
    When.STATUS_4: lambda _, match: match.fields["status"] == "4",
    When.STATUS_12: lambda _, match: match.fields["status"] == "12",
    When.PEER_IS_ALIVE: _peer_is_alive,
    When.TRANSFER_FAILED: lambda case, _: bool(case.unanswered(causes.FAILED_TRANSFER, causes.FAILED_CONNECTION)),
    When.RETRIES_USED_UP: _retries_were_used_up,
    When.BOOTSTRAP_NO_WAY_OUT: _bootstrap_has_no_way_out,
    When.BOOTSTRAP_SPANS_NETWORKS: _bootstrap_spans_networks,
    When.NCCL_NEVER_CONNECTED: _nccl_never_connected,
    When.SHM_WAS_OPENED: lambda case, _: not case.logs.of(patterns.SHM_NOT_OPENED),
    When.SLURM_LOST_A_NODE: lambda case, _: bool(case.logs.of(causes.LOST_A_NODE)),
    When.RDMA_LOST_THE_PEER: _rdma_lost_the_peer,
    When.RANKS_PARTED: lambda case, match: match in case.parted_ranks,
}
