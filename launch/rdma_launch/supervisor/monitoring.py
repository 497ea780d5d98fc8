"""Shows a job outside its run folder: its figures to the node's collector, and its transport in Slurm's comment.

Threads of their own do both, so a controller or a collector that hangs costs the job nothing.
"""

from __future__ import annotations

import contextlib
import json
import re
import socket
import threading
import time
from typing import Any

from rdma_launch.run.metrics import LONGEST_TEXT, SOCKET
from rdma_launch.slurm.commands import SlurmError
from rdma_launch.slurm.queue import replace_comment
from rdma_launch.util.processes import in_background
from rdma_launch.verl.metrics import NCCL_TIME, Step

_SENDING_PAUSE_S = 2.0
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 2.0, 600.0
_OURS_TO_SET = re.compile(r"|\(null\)|transport=(rdma|tcp|none|unknown)")


class MetricsPublisher:
    """Keeps sending the job's newest figures. Without a job id, it shows nothing."""

    def __init__(self, job_id: str | None) -> None:
        self._shown: dict[str, Any] = {}
        self._new_transport = threading.Event()
        if job_id:
            in_background(self._keep_sending)
            in_background(self._keep_commenting, job_id)

    def begin_attempt(self, name: str, **shown: Any) -> None:
        """Drop the earlier attempt's figures, and its word on the transport."""
        commented = "transport" in self._shown
        self._shown = {"name": name[:LONGEST_TEXT], **shown}
        if commented:
            self.transport("unknown")

    def transport(self, used: str) -> None:
        """Show the network in use, to the collector and in Slurm's comment."""
        if used != self._shown.get("transport"):
            self._show(transport=used)
            self._new_transport.set()

    def progress(self, **shown: Any) -> None:
        """Show that the job has just made progress, with any new figures."""
        self._show(progress_timestamp_seconds=time.time(), **shown)

    def _show(self, **shown: Any) -> None:
        self._shown = {**self._shown, **shown}

    def _keep_sending(self) -> None:
        while True:
            with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as collector:
                collector.connect(SOCKET)
                while True:
                    collector.send(json.dumps({"transport": "unknown", **self._shown}).encode())
                    time.sleep(_SENDING_PAUSE_S)
            time.sleep(_SENDING_PAUSE_S)

    def _keep_commenting(self, job_id: str) -> None:
        pause_s = _FIRST_PAUSE_S
        while self._new_transport.wait():
            self._new_transport.clear()
            try:
                replace_comment(job_id, f"transport={self._shown.get('transport', 'unknown')}", _OURS_TO_SET)
            except SlurmError:
                self._new_transport.wait(pause_s)
                self._new_transport.set()
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def figures_of(step: Step) -> dict[str, Any]:
    """Return a step's figures for the collector. What was not measured is None, and has no series."""
    seconds = _number(step["step_time_s"])

    def a_second(amount: object) -> float | None:
        number = _number(amount)
        return number / seconds if seconds and number is not None else None

    return {
        "reward_transport": step["reward_transport"],
        "step": _number(step["step"]),
        "reward": _number(step["reward"]),
        "step_seconds": seconds,
        "tokens_per_second": a_second(step["verl"].get("perf/total_num_tokens")),
        "aggregation_seconds": _number(step["aggregation_time_s"]),
        "aggregation_bytes_per_second": a_second(step["aggregation_bytes"]),
        "batch_wait_seconds": _number(step["batch_wait_s"]),
        "nccl_comm_time_seconds": _number(step["verl"].get(NCCL_TIME)),
    }


def _number(value: object) -> float | None:
    return float(value) if isinstance(value, (int, float)) and abs(value) < 1e300 else None
