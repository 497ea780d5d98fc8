"""Batch scripts that start Ray in the lab as its own manual does, for baselines."""

from __future__ import annotations

import shlex
import sys
from pathlib import Path

CPUS = 2


def script_head(ray_options: str, python: str = sys.executable) -> str:
    """The home folder and the report's URL keep Ray from the clouds' metadata services and from its usage server."""
    return f"""\
#!/bin/bash
#SBATCH --ntasks-per-node=1 --cpus-per-task={CPUS} --mem=4G
date +%s.%N > started
export PATH={shlex.quote(str(Path(python).parent))}:$PATH RAY_TMPDIR=$SLURM_TMPDIR RAY_USAGE_STATS_ENABLED=0
export HOME=$PWD RAY_USAGE_STATS_REPORT_URL=none://127.0.0.1/
echo {{}} > ray_bootstrap_config.yaml
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN=$(od -An -N16 -tx1 /dev/urandom | tr -d ' ') RAY_ADDRESS=10.77.0.11:6379
options="{ray_options} --object-store-memory=1288490188"
"""


# A worker refuses the dashboard flag, so only the head is given it.
SYMMETRIC_RUN = """\
srun --nodes=2 bash -c "ray symmetric-run --address $RAY_ADDRESS --min-nodes 2 $options \\
    \\$([ \\$SLURM_NODEID = 0 ] && echo --include-dashboard=false) -- bash driver.sh"
"""
LONE_HEAD = "ray start --head --node-ip-address=10.77.0.11 --include-dashboard=false $options && bash driver.sh\n"
