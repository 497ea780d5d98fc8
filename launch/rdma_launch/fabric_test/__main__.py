"""Usage: python -m rdma_launch.fabric_test REQUEST_AS_JSON, as a job with `runner: none`."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path

from rdma_launch.fabric_test.leader import lead
from rdma_launch.fabric_test.remote import gather, serve
from rdma_launch.fabric_test.result import Request, write_result
from rdma_launch.fabric_test.worker import Worker
from rdma_launch.run.folder import RunFolder
from rdma_launch.util.processes import in_background


def main() -> None:
    env, request = os.environ, Request(**json.loads(sys.argv[1]))
    secret = bytes.fromhex(Path(env["RDMA_LAUNCH_SECRET_FILE"]).read_text())
    address = env["RDMA_LAUNCH_HEAD_ADDRESS"], int(env["MASTER_PORT"])
    work = in_background(serve, Worker(request), env["SLURMD_NODENAME"], address, secret)
    if env["RDMA_LAUNCH_NODE_RANK"] == "0":
        folder = RunFolder(Path(env["RDMA_LAUNCH_RUN_DIR"]))
        with gather(address, secret, int(env["RDMA_LAUNCH_NUM_NODES"])) as remotes:
            write_result(folder, lead(request, remotes, folder.attempt(int(env["RDMA_LAUNCH_ATTEMPT"]))))
    work.join()


if __name__ == "__main__":
    main()
