"""Counts to $LAST, and saves each number. $FAULTS has, for each attempt, what strikes it at the number 3."""

import os
import sys
import time
from pathlib import Path

ERRORS = {
    "oom": "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB",
    "ecc": "CUDA error: uncorrectable ECC error encountered",
}
env = os.environ
rank, last_rank = int(env["RDMA_LAUNCH_NODE_RANK"]), int(env["RDMA_LAUNCH_NUM_NODES"]) - 1
fault = dict(enumerate(env.get("FAULTS", "").split(), 1)).get(int(env["RDMA_LAUNCH_ATTEMPT"]))
if rank != last_rank:
    print("waiting for the last node", flush=True)
    time.sleep(600 if fault in ERRORS else 0)
    sys.exit()

saved = Path(env["RDMA_LAUNCH_CHECKPOINT_DIR"], "number")
saved.parent.mkdir(exist_ok=True)
for number in range(int(saved.read_text()) + 1 if saved.exists() else 1, int(env["LAST"]) + 1):
    if number == 3 and fault in ERRORS:
        raise RuntimeError(ERRORS[fault])
    saved.write_text(str(number))
    print(f"counted {number}", flush=True)
