"""metrics.jsonl: one object a training step, derived from what VERL logged or printed in each attempt."""

from __future__ import annotations

import json
from typing import Any

from rdma_launch.files import tail
from rdma_launch.run.folder import CONSOLE_METRICS, VERL_METRICS, RunFolder
from rdma_launch.run.writing import append, replace

Step = dict[str, Any]
_REWARD = "critic/score/mean"
# Supervised training has this in place of a reward.
LOSS = "train/loss"
REWARD_FIGURES = "reward_transport/"
_REWARD_FIGURE_NAMES = ("aggregation_time_s", "aggregation_bytes", "batch_wait_s")
NCCL_TIME = "perf/nccl_comm_time"
_GATHER_TIME = REWARD_FIGURES + "nccl_comm_time"


def parse_step(line: bytes, attempt: int) -> Step | None:
    """None for a line that is no training step: validation before training, or one cut short."""
    try:
        logged = json.loads(line, parse_constant=lambda _: None)
        step, data = logged["step"], logged["data"]
        if not isinstance(step, int) or not (_REWARD in data or LOSS in data):
            return None
        # VERL's loggers take only numbers, so the transport's name is in a key.
        transport = next((name for name in ("ucx", "collective") if REWARD_FIGURES + name in data), "stock")
        return {
            "step": step,
            "reward": data.get(_REWARD),
            "step_time_s": data.get("timing_s/step"),
            "attempt": attempt,
            "reward_transport": transport,
            **{name: data.get(REWARD_FIGURES + name) for name in _REWARD_FIGURE_NAMES},
            "gather_time_s": data.get(_GATHER_TIME),
            "nccl_comm_time": data.get(NCCL_TIME, data.get(_GATHER_TIME)),
            "verl": data,
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def describe(step: Step) -> str:
    if isinstance(loss := step["verl"].get(LOSS), (int, float)):
        return f"step {step['step']:>3}  loss {loss:.3f}"
    reward, seconds = step["reward"], step["step_time_s"]
    text = f"step {step['step']:>3}  reward " + (f"{reward:.3f}" if isinstance(reward, (int, float)) else "NaN")
    return f"{text}  {seconds:.1f} s" if isinstance(seconds, (int, float)) else text


def last_step(folder: RunFolder) -> Step | None:
    for line in reversed(tail(folder.metrics, 1 << 18).splitlines()):
        try:
            step = json.loads(line)
        except ValueError:
            continue
        if isinstance(step, dict) and "step" in step:
            return step
    return None


class PrintedSteps:
    """Picks one sequence from the steps that a job prints, which several ranks and nodes may each do."""

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._node: str | None = None
        self.newest = -1

    def admit(self, node: str, number: int, line: bytes) -> bool:
        """Only the node that is ahead can take the numbering back, and only with figures that are new."""
        mark = hash((node, line))
        starts_again = node == self._node and number < self.newest and mark not in self._seen
        self._seen.add(mark)
        if number <= self.newest and not starts_again:
            return False
        self._node, self.newest = node, number
        return True


class MetricsWriter:
    """Keeps metrics.jsonl in step with the attempts' own files, by appending where that is enough."""

    def __init__(self, folder: RunFolder, attempt: int) -> None:
        self._folder = folder
        self._attempt = attempt
        self._newest_of: dict[str, int] = {}
        # The hash of each line in metrics.jsonl, by its step.
        self._written: dict[int, int] = {}

    def add(self, step: Step, source: str) -> None:
        """The step's line must already be in `source`, one of the attempt's own files."""
        number, line = step["step"], _encode(step)
        goes_on = bool(self._newest_of) and number > self._newest_of.get(source, -1)
        outranked = source == CONSOLE_METRICS and number in self._written
        if goes_on and number > next(reversed(self._written), -1):
            append(self._folder.metrics, line)
            self._written[number] = hash(line)
        elif not (goes_on and (outranked or self._written.get(number) == hash(line))):
            lines = {it["step"]: _encode(it) for it in self._all_steps()}
            replace(self._folder.metrics, b"".join(lines.values()))
            self._written = {it: hash(text) for it, text in lines.items()}
        self._newest_of[source] = number

    def has(self, number: int) -> bool:
        return any(step["step"] == number for step in self._all_steps())

    def _all_steps(self) -> list[Step]:
        """The `file` logger's line of a step wins over the printed one."""
        steps: list[Step] = []
        for attempt in range(1, self._attempt + 1):
            printed, logged = self._read(attempt, CONSOLE_METRICS), self._read(attempt, VERL_METRICS)
            merged = {step["step"]: step for step in (*printed, *logged)}
            for number in sorted(merged):
                _go_on(steps, merged[number])
        return steps

    def _read(self, attempt: int, source: str) -> list[Step]:
        steps: list[Step] = []
        path = self._folder.attempt(attempt) / source
        for line in path.read_bytes().splitlines() if path.exists() else []:
            if step := parse_step(line, attempt):
                _go_on(steps, step)
        return steps


def _go_on(steps: list[Step], step: Step) -> None:
    """A resumed program repeats the steps after its checkpoint; the newer ones count."""
    while steps and steps[-1]["step"] >= step["step"]:
        steps.pop()
    steps.append(step)


def _encode(step: Step) -> bytes:
    return json.dumps(step).encode() + b"\n"
