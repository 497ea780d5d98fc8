"""all_reduce_perf from nccl-tests, as a job step of its own: its ranks find each other through MPI."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rdma_launch.errors import LaunchError
from rdma_launch.fabric_test.sizes import GPU_LARGE_BYTES, LARGE_ROUNDS, SMALL_BYTES, SMALL_ROUNDS
from rdma_launch.fabric_test.tool import Tool
from rdma_launch.slurm.allocation import mpi_step

FIX = "Build nccl-tests with MPI=1, against an MPI that srun can start. SLURM_MPI_TYPE in `env` picks the plug-in."
_NAMES = ("all_reduce_perf_mpi", "all_reduce_perf")
# Ours is a folder of this node alone, which Slurm would try to make on every other.
_STEP_ENV = {"TMPDIR": "/tmp"}
# Each task takes its own node's settings: the arguments are node and file in turn, then `--` and the program.
WITH_OWN_SETTINGS = 'while [ "$1" != -- ]; do [ "$1" != "$SLURMD_NODENAME" ] || . "$2"; shift 2; done; shift; exec "$@"'


@dataclass(frozen=True)
class Row:
    size: int
    time_us: float
    bus_gbps: float


def find() -> str | None:
    return next(filter(None, map(shutil.which, _NAMES)), None) if shutil.which("srun") else None


def run(program: str, settings_files: Mapping[str, str], gpus: int, limit_s: float) -> tuple[float, list[float]]:
    """The bus bandwidth in Gb/s, and the times of small all-reduces in µs."""
    stated, failures = os.environ.get("SLURM_MPI_TYPE", "none"), []
    # Neither Slurm nor the program tells which of these it can really use.
    for mpi in ("pmix", "pmi2") if stated == "none" else (stated,):
        try:
            return _run_with(mpi, program, settings_files, gpus, limit_s)
        except LaunchError as error:
            failures.append(f"with {mpi}, {error.problems[0].message}")
    raise LaunchError.of("; ".join(failures))


def _run_with(mpi: str, program: str, files: Mapping[str, str], gpus: int, limit_s: float) -> tuple[float, list[float]]:
    def rows_of(*options: object) -> list[Row]:
        command = [*_srun(files, mpi), program, "-g", str(gpus), *map(str, options)]
        ending = Tool(command, limit_s, _STEP_ENV).finish()
        if ending.code != 0:
            raise LaunchError.of(ending.last_words)
        return parse(ending.text, len(files) * gpus)

    large = rows_of("-b", GPU_LARGE_BYTES, "-e", GPU_LARGE_BYTES, "-n", LARGE_ROUNDS)
    # A row is a mean, so each round gets a size of its own, one float more than the last.
    small = rows_of("-b", SMALL_BYTES, "-e", SMALL_BYTES + 4 * SMALL_ROUNDS, "-i", 4, "-n", 1, "-c", 0)
    if len(small) < 3:
        raise LaunchError.of("it printed too few rows")
    return large[-1].bus_gbps, [row.time_us for row in small[1:]]


def parse(text: str, ranks: int | None = None) -> list[Row]:
    """The out-of-place figures. Releases differ in their columns, so the heading says where they are."""
    if ranks and (ranks - 1) not in {int(it) for it in re.findall(r"^#\s+Rank\s+([0-9]{1,9}) ", text, re.MULTILINE)}:
        raise LaunchError.of("each node ran alone, so its figures say nothing of the fabric")
    if re.search(r"Out of bounds values : [1-9]", text):
        raise LaunchError.of("the sums are wrong")
    heading: Sequence[str] = ()
    rows = []
    for words in map(str.split, text.splitlines()):
        if words[:2] == ["#", "size"] and {"time", "busbw"} <= set(words):
            heading = words[1:]
        elif heading and len(words) >= len(heading):
            cells = [words[heading.index(name)] for name in ("size", "time", "busbw")]
            if all(re.fullmatch(r"[0-9]{1,15}(\.[0-9]+)?(e\+[0-9]{2})?", cell) for cell in cells):
                rows.append(Row(int(float(cells[0])), float(cells[1]), float(cells[2]) * 8))
    if not rows:
        raise LaunchError.of("it printed no figures")
    return rows


def _srun(settings_files: Mapping[str, str], mpi: str) -> list[str]:
    return [
        *mpi_step(list(settings_files), mpi),
        *("sh", "-c", WITH_OWN_SETTINGS, "sh", *(word for it in settings_files.items() for word in it), "--"),
    ]
