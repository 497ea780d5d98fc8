"""One pair on one rail, from the smallest packet up, so that the first step to fail names the problem."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rdma_launch.fabric_test import result
from rdma_launch.fabric_test.rails import End
from rdma_launch.fabric_test.remote import NoAnswer, Remote
from rdma_launch.fabric_test.result import Link, Request
from rdma_launch.fabric_test.tool import BANDWIDTH, LATENCY


@dataclass(frozen=True)
class Side:
    """Describes one end of a pair."""

    remote: Remote
    end: End
    # Where the node takes TCP connections.
    address: str
    on_gpu: bool = False


class _Failed(Exception):
    """Ends a pair's test. Its arguments are the problem and a detail."""


class PairTest:
    """Measures both directions between two nodes, and keeps what it finds in `links`."""

    def __init__(self, request: Request, one: Side, other: Side, round_number: int, rail: int) -> None:
        self._request, self._one, self._other = request, one, other
        self._directions = [(one, other), (other, one)]
        rate = min((side.end.rate_gbps for side in (one, other) if side.end.rate_gbps), default=None)
        self.links = [
            Link(round_number, source.remote.name, target.remote.name, rail, source.end.name, target.end.name)
            for source, target in self._directions
        ]
        for link in self.links:
            link.rate_gbps, link.memory = rate, "gpu" if one.on_gpu and other.on_gpu else "host"
        self.ping_could_not_run = False

    def run(self, over_tcp: bool) -> None:
        """Try each step in turn. The first that fails gives its problem to each link that has no rate yet."""
        try:
            answers_ping = self._check_mtu()
            if not over_tcp:
                self._check_small_writes(answers_ping)
            self._measure(self._tcp_bandwidth if over_tcp else self._verbs_bandwidth)
        except (NoAnswer, _Failed) as error:
            problem, detail = error.args if isinstance(error, _Failed) else (result.NO_ANSWER, str(error))
            for link in self.links:
                if link.gbps is None:
                    link.problem, link.detail = problem, detail

    def _check_mtu(self) -> bool | None:
        """Return whether ping gets through. Many sites drop it, so its silence is no fault by itself."""
        here, there = self._one.end, self._other.end
        if not (here.address and there.address):
            return None  # On InfiniBand, the subnet manager gives each path an MTU that fits.

        def ping(mtu: int | None) -> bool | None:
            answered: bool | None = self._call(self._one, "ping", own=here.address, other=there.address, mtu=mtu)
            return answered

        mtu = min(here.mtu or 1500, there.mtu or 1500)
        whole = ping(mtu)
        self.ping_could_not_run = whole is None
        if whole is not False:
            return whole
        if not ping(None):
            return False
        if not ping(mtu):
            raise _Failed(result.PATH_MTU, f"{mtu} bytes")
        return True

    def _check_small_writes(self, answers_ping: bool | None) -> None:
        answer = self._perftest(LATENCY, self._one, self._other)
        for link in self.links:
            link.latency_us = answer["latency_us"]
        if answer["latency_us"] is not None:
            return
        if (plain := self._fetch(self._other, self._one, seconds=0))["latency_us"] is None:
            raise _Failed(result.TCP_BLOCKED, plain["said"])
        problem = {True: result.NO_ROCE, False: result.UNREACHABLE, None: result.NO_RDMA}[answers_ping]
        raise _Failed(problem, f"{LATENCY}: {answer['said']}")

    def _measure(self, bandwidth: Callable[[Link, Side, Side], dict[str, Any]]) -> None:
        for link, (source, target) in zip(self.links, self._directions):
            answer = bandwidth(link, source, target)
            if answer["gbps"] is None:
                raise _Failed(result.STALLS, answer["said"])
            link.gbps = answer["gbps"]

    def _verbs_bandwidth(self, link: Link, source: Side, target: Side) -> Any:
        return self._perftest(BANDWIDTH, source, target, self._request.seconds, link.memory == "gpu")

    def _tcp_bandwidth(self, link: Link, source: Side, target: Side) -> Any:
        answer = self._fetch(source, target, self._request.seconds)
        link.latency_us = answer["latency_us"]
        if link.latency_us is None:
            raise _Failed(result.UNREACHABLE, answer["said"])
        return answer

    def _perftest(self, tool: str, source: Side, target: Side, seconds: float = 0, on_gpu: bool = False) -> Any:
        test = {"tool": tool, "seconds": seconds, "on_gpu": on_gpu}
        server = self._call(target, "listen", port=target.end.name, **test)
        if "failed" in server:
            raise _Failed(result.NO_ANSWER, f"{tool} on {target.remote.name}: {server['failed']}")
        try:
            return self._call(source, "call", port=source.end.name, address=target.address, **server, **test)
        finally:
            self._call(target, "stop_listening")

    def _fetch(self, source: Side, target: Side, seconds: float) -> Any:
        return self._call(target, "fetch", seconds=seconds, **self._call(source, "tcp_source"))

    def _call(self, side: Side, verb: str, **arguments: Any) -> Any:
        return side.remote.call(verb, self._request.timeout_s + self._request.seconds, **arguments)
