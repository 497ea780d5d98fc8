"""Slurm's commands, played in this process, with a controller that can lose an answer or its whole state."""

import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

LIVE = ("PENDING", "RUNNING")
TIMED_OUT = "Socket timed out on send/recv operation"


@dataclass
class Job:
    script: str
    output: str
    text: str = ""
    id: str = ""
    state: str = "PENDING"


@dataclass
class PlayedSlurm:
    name: str
    jobs: dict = field(default_factory=dict)
    # Requests that the controller has been sent, and has not yet taken up.
    on_the_way: list = field(default_factory=list)
    next_answer: str = "given"
    is_up: bool = True
    on_cancel: object = None
    last_id: int = 0

    def accept(self, job):
        self.last_id += 1
        job.id = str(self.last_id)
        self.jobs[job.id] = job
        return job

    def lose_state(self):
        self.jobs, self.last_id = {}, 0

    def run(self, command, **_):
        """Stands in for subprocess.run."""
        program, *arguments = command
        options = dict(it.partition("=")[::2] for it in arguments if it.startswith("--"))
        try:
            if not self.is_up:
                raise ConnectionError("Unable to contact slurm controller (connect failure)")
            if "--clusters" in options or program in ("sacct", "sinfo"):
                raise ConnectionError("Slurm accounting storage is disabled")
            return subprocess.CompletedProcess(command, 0, getattr(self, program)(arguments, options) or "", "")
        except ConnectionError as error:
            return subprocess.CompletedProcess(command, 1, "", f"{program}: error: {error}")

    def sbatch(self, arguments, options):
        answer, self.next_answer = self.next_answer, "given"
        job = Job(arguments[-1], options["--output"], Path(arguments[-1]).read_text())
        if answer == "refused":
            raise ConnectionError("Batch job submission failed: Invalid account")
        if answer == "late":
            self.on_the_way.append(job)
            raise ConnectionError(TIMED_OUT)
        self.accept(job)
        if answer == "lost":
            raise ConnectionError(TIMED_OUT)
        if answer == "interrupted":
            raise KeyboardInterrupt
        return f"{job.id}\n"

    def squeue(self, _arguments, options):
        wanted = options["--jobs"].split(",") if "--jobs" in options else self.jobs
        jobs = [job for job in self.jobs.values() if job.id in wanted]
        if "--Format" in options:
            return "".join(f"{job.output if 'STDOUT' in options['--Format'] else 1}\n" for job in jobs)
        fields = [{"i": job.id, "T": job.state, "r": "None", "o": job.script} for job in jobs]
        return "".join(
            re.sub(r"%(\w)", lambda it, of=of: of.get(it[1], "N/A"), options["--format"]) + "\n" for of in fields
        )

    def scancel(self, arguments, _options):
        job = self.jobs.get(arguments[-1])
        if job and job.state in LIVE:
            job.state = "CANCELLED"
            self.on_cancel(job)

    def scontrol(self, arguments, _options):
        if arguments[0] == "requeue":
            self.jobs[arguments[1]].state = "PENDING"
        return f"ClusterName             = {self.name}\n"
