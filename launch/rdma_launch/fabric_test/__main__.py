"""The fabric test's program, which runs on every node of a job with `runner: none`. The first node leads.

Usage: python -m rdma_launch.fabric_test REQUEST_AS_JSON
"""

import itertools
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rdma_launch.fabric_test.all_reduce import AllReduces
from rdma_launch.fabric_test.blame import link_findings
from rdma_launch.fabric_test.pair import PairTest, Side
from rdma_launch.fabric_test.rails import grouped
from rdma_launch.fabric_test.remote import Remote, at_once, gather, serve
from rdma_launch.fabric_test.result import DEFAULT_MIN_GBPS, FILE_NAME, RDMA, TCP, Request, Result, median_gbps
from rdma_launch.fabric_test.search import Limits, Pair, Search
from rdma_launch.fabric_test.survey import Survey
from rdma_launch.fabric_test.worker import Worker
from rdma_launch.findings import Finding
from rdma_launch.run.folder import RunFolder
from rdma_launch.util.files import write_json
from rdma_launch.util.processes import in_background

_SEVERITIES = ("error", "warning", "info")


def main() -> None:
    """Serve the leader's calls. On the first node, also lead the test and store its result."""
    env, request = os.environ, Request(**json.loads(sys.argv[1]))
    secret = bytes.fromhex(Path(env["RDMA_LAUNCH_SECRET_FILE"]).read_text())
    address = env["RDMA_LAUNCH_HEAD_ADDRESS"], int(env["MASTER_PORT"])
    work = in_background(serve, Worker(request), env["SLURMD_NODENAME"], address, secret)
    if env["RDMA_LAUNCH_NODE_RANK"] == "0":
        folder = RunFolder(Path(env["RDMA_LAUNCH_RUN_DIR"]))
        with gather(address, secret, int(env["RDMA_LAUNCH_NUM_NODES"])) as remotes:
            result = _lead(request, remotes, folder.attempt(int(env["RDMA_LAUNCH_ATTEMPT"])))
            write_json(folder.path / FILE_NAME, result.to_json())
    work.join()


def _lead(request: Request, remotes: Mapping[str, Remote], logs: Path) -> Result:
    survey = Survey(request, remotes, logs)
    soft = any(end.soft for rail in survey.rails for end in rail.values())
    stated = request.min_gbps if request.min_gbps is not None or survey.over_tcp else request.site_min_gbps
    min_gbps = DEFAULT_MIN_GBPS if stated is None and not survey.over_tcp else stated
    result = Result(TCP if survey.over_tcp else RDMA, survey.nodes, soft, request.full, min_gbps=min_gbps)
    limits = Limits(min_gbps, result.on_hardware)
    searches = [Search(list(rail), request.full, limits) for rail in survey.rails]
    notes = _Rounds(request, remotes, survey, result).run(searches)
    result.findings = [*_absences(request), *survey.findings, *link_findings(searches, stated is None), *notes]
    if request.all_reduce:
        faulty = {node for it in result.findings if it.is_error and it.port for node in it.nodes}
        healthy = {node: remotes[node] for node in survey.offers if node not in faulty.union(result.exclude)}
        rails_gbps = sum(search.thresholds.usual_gbps or 0 for search in searches) if limits.hardware else None
        AllReduces(request, healthy, survey, rails_gbps).add_to(result)
    result.findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    return result


def _absences(request: Request) -> list[Finding]:
    fix = "Check its power, its link and MTU, and slurmd."
    findings = [Finding(f"{why}.", fix, id="node-dead", nodes=(node,)) for node, why in request.dead.items()]
    for node, why in request.skipped.items():
        fix = "Test it once Slurm allows jobs there."
        findings.append(Finding(f"not tested: {why}.", fix, id="node-skipped", severity="warning", nodes=(node,)))
    return grouped(findings, node_count=len(request.dead) + 1)


class _Rounds:
    """Runs the pairs that the searches ask for, and prints the progress."""

    def __init__(self, request: Request, remotes: Mapping[str, Remote], survey: Survey, result: Result) -> None:
        self._request, self._remotes, self._survey, self._result = request, remotes, survey, result
        self._mtu_unchecked = False

    def run(self, searches: Sequence[Search]) -> list[Finding]:
        """Run all rounds, and return any notes. Rails take turns, since two ports of a card share its PCIe link."""
        for number in itertools.count(1):
            wanted = [(rail, pairs) for rail, search in enumerate(searches) if (pairs := search.next_pairs())]
            if not wanted:
                break
            self._result.rounds = number
            for rail, pairs in wanted:
                tests = self._run_pairs(number, rail, pairs)
                searches[rail].add_round([test.links for test in tests])
                print(f"round {number} of at most {searches[rail].most_rounds}, rail {rail}: {_summary(tests)}")
        if self._mtu_unchecked:
            message = "ping cannot run on some nodes, so their paths' MTU was not checked."
            return [Finding(message, "Install iputils' ping.", id="mtu-unchecked", severity="info")]
        return []

    def _run_pairs(self, number: int, rail: int, pairs: Sequence[Pair]) -> list[PairTest]:
        def side(node: str) -> Side:
            end, address = self._survey.rails[rail][node], self._survey.offers[node].interface.address
            return Side(self._remotes[node], end, address or "", (node, end.name) in self._survey.on_gpu)

        tests = [PairTest(self._request, side(one), side(other), number, rail) for one, other in pairs]
        at_once(lambda test: test.run(self._survey.over_tcp), tests)
        self._result.links += [link for test in tests for link in test.links]
        self._mtu_unchecked |= any(test.ping_could_not_run for test in tests)
        return tests


def _summary(tests: Sequence[PairTest]) -> str:
    median = median_gbps(link for test in tests for link in test.links)
    failed = sum(any(link.problem for link in test.links) for test in tests)
    speed = f", median {median:.4g} Gb/s" if median is not None else ""
    return f"{len(tests)} pair(s){speed}" + (f", {failed} failed" if failed else "")


if __name__ == "__main__":
    main()
