"""What the job file shows by itself, or beside this host's files."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from rdma_launch.fabric.gpus import read_gpus
from rdma_launch.findings import Finding
from rdma_launch.job.checks.container import container_problems
from rdma_launch.job.checks.program import program_problems
from rdma_launch.job.load import LoadedJob
from rdma_launch.job.resolve import Target
from rdma_launch.verl.job import named_files
from rdma_launch.verl.job_rules import job_problems
from rdma_launch.verl.rules import missing_file

# With only a redirection, `exec` starts nothing.
_EXEC_OF_A_COMMAND = re.compile(r"""(?:.*(?:;|&&))?\s*exec\s+(?![0-9]*[<>]|&>|\{\w+\}[<>])[^\n&|()'"]*""")


def job_file_problems(loaded: LoadedJob, target: Target) -> Iterator[Finding]:
    yield from _likely_slips(loaded)
    yield from _setup_syntax(loaded)
    yield from _setup_that_never_ends(loaded)
    yield from container_problems(loaded, target.local)
    yield from program_problems(loaded, target)
    if loaded.job.is_verl:
        yield from job_problems(loaded.verl_job)
        # On a cluster, the nodes may have what this host lacks.
        yield from _verl_files(loaded, "error" if target.local else "warning")
    if target.local:
        yield from _this_machine(loaded)


def _likely_slips(loaded: LoadedJob) -> Iterator[Finding]:
    job = loaded.job
    if job.time and re.fullmatch(r"[0-9]+:[0-9]+", job.time):
        message = f"Slurm reads `time: {job.time}` as minutes and seconds"
        yield loaded.place("time").problem(message, f"For hours, write {job.time}:00.", "warning")
    if job.sbatch.get("signal", "false").lower() != "false":
        message = "`sbatch.signal` would end the job early, since the kit's own processes would die of it"
        fix = "Remove it. With `retries`, the program is asked to save before the time limit."
        yield loaded.place("sbatch", "signal").problem(message, fix)
    if job.memory and re.fullmatch(r"[1-9][0-9]{0,2}", job.memory):
        message = f"Slurm reads `memory: {job.memory}` as MiB"
        yield loaded.place("memory").problem(message, f"For GiB, write {job.memory}G.", "warning")


def _setup_syntax(loaded: LoadedJob) -> Iterator[Finding]:
    bash = shutil.which("bash")
    for index, line in enumerate(loaded.job.setup if bash else []):
        parsed = subprocess.run([str(bash), "-n", "-O", "extglob"], input=line.encode(), capture_output=True)
        if parsed.returncode:
            said = parsed.stderr.decode(errors="replace").partition("\n")[0].rpartition(": ")[2]
            fix = "Each entry must be a whole command; use `|` for one of several lines."
            yield loaded.place("setup", index).problem(f"bash cannot read this `setup` entry: {said}", fix)


def _setup_that_never_ends(loaded: LoadedJob) -> Iterator[Finding]:
    for index, line in enumerate(loaded.job.setup):
        # A script that starts itself again is harmless, and one with a condition may be.
        if _EXEC_OF_A_COMMAND.fullmatch(line.strip()) and not re.search(r"\$0|\[|\btest\b", line):
            fix = "Remove `exec`. What the job is to run goes under `command` or `verl`."
            message = "this `exec` replaces the job's script, so the program would never start"
            yield loaded.place("setup", index).problem(message, fix)


def _verl_files(loaded: LoadedJob, severity: str) -> Iterator[Finding]:
    if loaded.job.setup:
        return  # It may stage or build them.
    for key, path, place in named_files(loaded.verl):
        in_the_image = loaded.job.container and path.startswith("/")  # The job's start looks there.
        if not in_the_image and (missing := missing_file(key, path, str(loaded.folder))):
            yield place.problem(missing.message, missing.fix, severity)


def _this_machine(loaded: LoadedJob) -> Iterator[Finding]:
    job = loaded.job
    if job.nodes > 1:
        yield loaded.place("nodes").problem(f"--local has one node, not {job.nodes}", "Add --set nodes=1.")
    if job.gpus_per_node and not (job.is_verl and loaded.verl_job.on_cpu):
        here = sum(gpu.granted for gpu in read_gpus(Path("/"), os.environ))
        # Some sandboxes and other vendors' drivers hide the PCI bus.
        unknown = not here and any(map(os.path.exists, ["/dev/nvidiactl", "/dev/kfd", "/dev/dxg"]))
        if here < job.gpus_per_node and not unknown:
            message = f"this machine has {here} GPU(s), not {job.gpus_per_node}"
            yield loaded.place("gpus_per_node").problem(message, f"Add --set gpus_per_node={here}.")
