"""The job's own short folder on the node's own disk."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from rdma_launch.errors import LaunchError
from rdma_launch.mounts import mount_of, read_mounts

# A Unix socket's path may be 107 bytes, and Ray appends up to 66 to its folder.
LONGEST_RAY_PATH = 40


@dataclass(frozen=True)
class Scratch:
    path: Path
    # A folder beside it, which outlives the attempt.
    kept_cache: Path | None = None

    @classmethod
    def create(cls, environ: Mapping[str, str]) -> Scratch:
        wanted = [environ.get("SLURM_TMPDIR"), environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"]
        bases = [os.path.realpath(base) for base in wanted if base]
        short = [base for base in bases if len(os.fsencode(f"{base}/rl-12345678/ray")) <= LONGEST_RAY_PATH]
        mounts = read_mounts()
        for base in sorted(short, key=lambda base: unsuitable(base, mounts)):
            try:
                scratch = cls(Path(tempfile.mkdtemp(prefix="rl-", dir=base)))
                scratch.temp.mkdir()
                scratch.nccl.mkdir()
            except OSError:
                continue
            return scratch
        raise LaunchError.of(f"none of {', '.join(short)} can be written", "Set TMPDIR to a short, local folder.")

    @property
    def kit(self) -> Path:
        return self.path / "kit"

    @property
    def ray(self) -> Path:
        return self.path / "ray"

    @property
    def ray_logs(self) -> Path:
        return self.ray / "session_latest/logs"

    @property
    def temp(self) -> Path:
        return self.path / "tmp"

    @property
    def cache(self) -> Path:
        return self.kept_cache or self.path / "cache"

    @property
    def home(self) -> Path:
        return self.path / "home"

    @property
    def token(self) -> Path:
        return self.path / "ray-token"

    @property
    def verl_metrics(self) -> Path:
        return self.path / "verl-metrics.jsonl"

    @property
    def program_secret(self) -> Path:
        return self.path / "secret"

    @property
    def nccl(self) -> Path:
        return self.path / "nccl"

    @property
    def events(self) -> Path:
        return self.path / "events.jsonl"

    @property
    def shared_memory(self) -> Path:
        return self.path / "shared-memory"

    @property
    def stop_request(self) -> Path:
        return self.path / "stop"

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)


def unsuitable(folder: str, mounts: str) -> bool:
    """On a network file system, or where compiled kernels could not be loaded."""
    mount = mount_of(Path(folder), mounts)
    return mount is not None and (mount.on_network or "noexec" in mount.options)
