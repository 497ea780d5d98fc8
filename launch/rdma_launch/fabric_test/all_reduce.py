"""An all-reduce over the nodes that passed: by nccl-tests where it is installed, or else by torch."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

from rdma_launch.errors import LaunchError
from rdma_launch.fabric_test import nccl_tests
from rdma_launch.fabric_test.remote import NoAnswer, Remote, at_once
from rdma_launch.fabric_test.result import AllReduce, Finding, Request, Result
from rdma_launch.fabric_test.survey import Survey
from rdma_launch.fabric_test.tool import Ending
from rdma_launch.kit import result_in

_SMALLEST_OF_SCALE = 4
# Importing torch from a shared disk, and NCCL's set-up, take far longer than the test.
_START_UP_S = 300
_SHARE_OF_RAILS = 0.5
_FOLLOWERS = ("hung", "timed out", "timeout", "peer", "remote")


def sizes_for(nodes: int, scale: bool) -> list[int]:
    doubling = (_SMALLEST_OF_SCALE << power for power in range(nodes.bit_length()))
    return [*(size for size in doubling if scale and size < nodes), nodes]


def figures(nodes: int, tool: str, bus_gbps: float, times_us: Sequence[float]) -> AllReduce:
    p99 = statistics.quantiles(times_us, n=100, method="inclusive")[-1]
    return AllReduce(nodes, tool, bus_gbps, statistics.median(times_us), p99, statistics.pstdev(times_us))


class AllReduces:
    def __init__(self, request: Request, remotes: Mapping[str, Remote], survey: Survey, rails_gbps: float | None):
        """`rails_gbps` is what a node's rails carry together, on hardware."""
        self._request, self._remotes, self._survey, self._rails_gbps = (
            request,
            list(remotes.values()),
            survey,
            rails_gbps,
        )
        offers = [survey.offers[node] for node in remotes]
        self._gpus = min((offer.gpus for offer in offers), default=0)
        self._torch = all(offer.torch for offer in offers)
        self._nccl_tests = nccl_tests.find() if self._gpus else None
        self._limit_s = _START_UP_S + request.timeout_s
        self._findings: list[Finding] = []

    def add_to(self, result: Result) -> None:
        if len(self._remotes) < 2 or not (self._torch or self._nccl_tests):
            why = "fewer than two nodes passed" if len(self._remotes) < 2 else "there is neither nccl-tests nor torch"
            fix = "It needs two good nodes, and all_reduce_perf on the PATH or torch in the job's `python`."
            result.findings.append(Finding("all-reduce-skipped", "info", [], f"No all-reduce ran: {why}.", fix))
            return
        for size in sizes_for(len(self._remotes), self._request.scale):
            started, remotes = time.monotonic(), self._remotes[:size]
            measured = self._measure(remotes)
            result.all_reduce.append(measured)
            said = f"failed: {measured.problem}" if measured.problem else f"{measured.bus_gbps:.4g} Gb/s"
            print(f"all-reduce on {size} nodes ({measured.tool}): {said}")
            self._findings += self._judge(measured, remotes, time.monotonic() - started, result.min_gbps)
        result.findings += self._findings

    def _measure(self, remotes: Sequence[Remote]) -> AllReduce:
        if self._nccl_tests:
            try:
                files = {it.name: it.call("export_environment", self._request.timeout_s) for it in remotes}
                measured = nccl_tests.run(self._nccl_tests, files, self._gpus, self._limit_s)
                return figures(len(remotes), "nccl-tests", *measured)
            except (LaunchError, NoAnswer) as error:
                why = error.problems[0].message if isinstance(error, LaunchError) else str(error)
                if not self._torch:
                    return AllReduce(len(remotes), "nccl-tests", problem=why)
                message = f"nccl-tests gave no result, so torch ran in its place: {why}"
                self._findings.append(Finding("nccl-tests-failed", "warning", [], message, nccl_tests.FIX))
                self._nccl_tests = None
        tool = "torch, NCCL" if self._gpus else "torch, gloo over TCP"
        try:
            return self._by_torch(remotes, tool)
        except NoAnswer as error:
            return AllReduce(len(remotes), tool, problem=str(error))

    def _by_torch(self, remotes: Sequence[Remote], tool: str) -> AllReduce:
        each = self._gpus or 1
        env = {
            "MASTER_ADDR": self._survey.offers[remotes[0].name].interface.address,
            "MASTER_PORT": str(remotes[0].call("free_port", self._request.timeout_s)),
            "WORLD_SIZE": str(len(remotes) * each),
        }

        def ranks_of(index: int) -> list[tuple[str, Ending]]:
            ranks = {"first": index * each, "gpus": self._gpus, "env": env, "within_s": self._limit_s}
            answers = remotes[index].call("torch_ranks", self._limit_s, **ranks)
            return [(remotes[index].name, Ending(**answer)) for answer in answers]

        endings = [it for ranks in at_once(ranks_of, range(len(remotes))) for it in ranks]
        if failed := [(node, ending) for node, ending in endings if ending.code != 0]:
            # The others only time out, or lose the rank that failed.
            node, ending = min(failed, key=lambda it: any(word in it[1].last_words.lower() for word in _FOLLOWERS))
            return AllReduce(len(remotes), tool, problem=f"{node}: {ending.last_words}")
        return figures(len(remotes), tool, **result_in(endings[0][1].text))

    def _judge(
        self, it: AllReduce, remotes: Sequence[Remote], took_s: float, min_gbps: float | None
    ) -> Iterator[Finding]:
        what = f"The all-reduce on {it.nodes} nodes"
        if it.problem:
            fix = "`rdma-launch diagnose` on this run reads NCCL's logs."
            yield Finding("all-reduce-failed", "error", [], f"{what} failed: {it.problem}", fix, certain=False)
        elif not self._gpus or self._request.tcp or not self._survey.fabrics:
            return
        elif nodes := [remote.name for remote in remotes if self._used_sockets(remote, took_s)]:
            fix = "Look for `NET/IB` and `NET/Plugin` in `logs --nccl`."
            yield Finding("socket-fallback", "error", nodes, f"{what} ran over sockets, not RDMA.", fix)
        elif self._rails_gbps and (it.bus_gbps or 0) < _SHARE_OF_RAILS * self._rails_gbps:
            message = f"{what} reaches {it.bus_gbps:.4g} Gb/s, where a node's rails carry {self._rails_gbps:.4g}."
            severity = "error" if (it.bus_gbps or 0) < (min_gbps or 0) else "warning"
            fix = "Look for GDRDMA in `logs --nccl`; check NVLink, and the switches' uplinks."
            yield Finding("all-reduce-slow", severity, [], message, fix, certain=False)

    def _used_sockets(self, remote: Remote, within_s: float) -> bool:
        try:
            return bool(remote.call("nccl_used_sockets", self._request.timeout_s, within_s=within_s + 1))
        except NoAnswer:
            return False
