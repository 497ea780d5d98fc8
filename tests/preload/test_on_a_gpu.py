"""Real CUDA in a forked process, after an import that would have spoilt it."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import rdma_launch
from rdma_launch.agent.preload import relay
from rdma_launch.kit import helper_command
from support.launcher import wait_for

pytestmark = [pytest.mark.soak, pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU")]


@pytest.mark.parametrize("look", ["is_available()", "device_count()", "get_device_capability()"])
def test_a_module_that_looks_at_the_gpus_is_left_out_and_forks_still_compute(tmp_path, look):
    (tmp_path / "looks.py").write_text(f"import torch; torch.cuda.{look}")
    (tmp_path / "program.py").write_text("import torch; print(torch.ones(3, device='cuda').sum().item())")
    options = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(tmp_path)}}
    command = helper_command(sys.executable, Path(rdma_launch.__file__).parents[1], "rdma_launch.agent.preload.server")
    log = tmp_path / "log"
    with tempfile.TemporaryDirectory(dir="/tmp") as private, log.open("w") as output:
        command += [private, "program", "torch,torch._dynamo", "looks"]
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, start_new_session=True, **options)
        try:
            wait_for(lambda: "serving" in log.read_text())
            program = [sys.executable, shutil.copy(relay.__file__, private), relay.PROGRAM, "-m", "program"]
            assert subprocess.check_output(program, text=True, **options) == "3.0\n"
            wait_for(lambda: " forked " in log.read_text())
        finally:
            os.killpg(server.pid, 9)
            server.wait()
    assert "stops short of looks" in log.read_text()
