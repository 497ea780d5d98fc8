"""A run's last step and reward, at a cost that thousands of runs can bear."""

from __future__ import annotations

import os
import re
from typing import Any

from rdma_launch.run.folder import RunFolder
from rdma_launch.run.metrics import last_step

_USUAL_TAIL_BYTES = 1 << 14
# How `metrics.py` begins a line. The hundred figures that follow are most of the time that parsing takes.
_HEAD = re.compile(rb'\n\{"step": ([0-9]{1,18}), "reward": (-?[0-9]+\.[0-9]+), ')


def progress(folder: RunFolder) -> tuple[Any, Any]:
    try:
        file = os.open(folder.metrics, os.O_RDONLY)
        try:
            start = max(0, os.lseek(file, 0, os.SEEK_END) - _USUAL_TAIL_BYTES)
            end = (b"" if start else b"\n") + os.pread(file, _USUAL_TAIL_BYTES, start)
        finally:
            os.close(file)
    except OSError:
        return None, None
    if end.endswith(b"}\n") and (head := _HEAD.match(end, end.rfind(b"\n", 0, -1))):
        return int(head[1]), float(head[2])
    step = last_step(folder) or {}
    return step.get("step"), step.get("reward")
