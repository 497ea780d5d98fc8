"""The real server and relay, with small modules in place of torch, and a stand-in for Ray's setup_worker.py."""

import contextlib
import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import rdma_launch
from rdma_launch.agent.preload import NOTICE, relay
from rdma_launch.kit import helper_command
from rdma_launch.util.processes import read_process
from support.launcher import wait_for

LIBRARY = "import os\nPID = os.getpid()\nSEEN = os.environ.get('NCCL_SEEN')\nALL = dict(os.environ)\n"
LIBRARY += "os.environ.setdefault('SET_BY_LIBRARY', '1')\n"
REPORT = """
import json, os, random, signal, sys, library
print(json.dumps({
    "forked": library.PID != os.getpid(), "seen": library.SEEN, "random": random.random(), "pid": os.getpid(),
    "same": {
        "argv": sys.argv, "env": dict(os.environ), "folder": os.getcwd(), "path": sys.path, "name": __name__,
        "main": sys.modules["__main__"].__file__, "input": sys.stdin.read(), "files": os.listdir("/proc/self/fd"),
        "handlers": [str(signal.getsignal(it)) for it in signal.valid_signals()], "wakeup": signal.set_wakeup_fd(-1),
        "blocked": list(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
    },
}))
"""
WAIT = "import os, time; print(os.getpid(), flush=True); time.sleep(600)"


class Node:
    def __init__(self, folder, private):
        self.folder, self.private, self.libraries = folder / "job", private, folder / "libraries"
        self.folder.mkdir()
        self.log = folder / "log"
        self.env = {"PATH": os.defpath, "PYTHONPATH": str(self.libraries), "NCCL_IB_HCA": "a", "LANG": "C.UTF-8"}
        self.started = []
        self.install("library.py", LIBRARY)
        (self.folder / "report.py").write_text(REPORT)
        self.relay = shutil.copy(relay.__file__, private)

    def install(self, name, text):
        (self.libraries / name).parent.mkdir(parents=True, exist_ok=True)
        (self.libraries / name).write_text(text)

    def serve(self, *groups, program="report"):
        command = helper_command(
            sys.executable, Path(rdma_launch.__file__).parents[1], "rdma_launch.agent.preload.server"
        )
        with self.log.open("w") as log:
            self.server = self.start(
                [*command, self.private, program, *groups], stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        wait_for(self.listens)

    def listens(self):
        return f"{self.private}/socket" in Path("/proc/net/unix").read_text() or self.server.poll() is not None

    def start(self, command, env=None, **options):
        env = {name: value for name, value in {**self.env, **(env or {})}.items() if value is not None}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        options = {**pipes, "start_new_session": True, **options}
        self.started.append(subprocess.Popen(command, cwd=self.folder, env=env, text=True, **options))
        return self.started[-1]

    def program(self, code):
        (self.folder / "program.py").write_text(code)
        return self.start([sys.executable, self.relay, "--program", "-m", "program"])

    def report(self, *arguments, env=None, relayed=True, for_ray=False):
        before = [self.relay, *([] if for_ray else ["--program"])] if relayed else []
        process = self.start([sys.executable, *before, *(arguments or ["-m", "report"])], env)
        output, errors = process.communicate("typed", timeout=60)
        assert process.returncode == 0, errors
        return json.loads(output)

    def worker(self, **context):
        script = str(self.folder / "report.py")
        options = [f"--serialized-runtime-env-context={json.dumps(context)}", "--language=PYTHON"]
        return self.report(script, "--a=b", *options, for_ray=True)

    @property
    def notices(self):
        return [line.partition(NOTICE)[2] for line in self.log.read_text().splitlines() if NOTICE in line]


@pytest.fixture
def node(tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as private:  # A socket's path must be short.
        node = Node(tmp_path, private)
        yield node
        for process in node.started:
            with process, contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def gone(pid):
    return not (process := read_process(pid)) or process.zombie


def test_a_forked_program_finds_itself_as_a_plain_one_does(node):
    node.serve("library", "not_installed.at_all")
    arguments = ["-m", "report", "two words", "", "--language=x", "\udcff\n"]
    env = {"RANK": "3", "CUDA_VISIBLE_DEVICES": "\udcfe", "NCCL_IB_HCA": None}
    first, second = (node.report(*arguments, env=env) for _ in range(2))
    plain = node.report(*arguments, env=env, relayed=False)
    assert (first["forked"], second["forked"], plain["forked"]) == (True, True, False)
    assert first["same"] == plain["same"] and plain["same"]["input"] == "typed"
    assert first["random"] != second["random"]
    assert node.notices == []
    assert stat.S_IMODE(os.stat(f"{node.private}/socket").st_mode) == 0o600


def test_a_worker_gets_its_runtime_envs_variables_and_not_rays_own_options(node):
    node.serve("library")
    seen = node.worker(env_vars={"RANK": "1", "MASTER_PORT": "9"}, py_executable=sys.executable, command_prefix=[])
    plain = node.report(str(node.folder / "report.py"), "--a=b", env={"RANK": "1", "MASTER_PORT": "9"}, relayed=False)
    assert seen["forked"] and seen["same"] == plain["same"]


@pytest.mark.parametrize(
    ("context", "why"),
    [
        ({"py_executable": "nsys profile python"}, "under nsys"),
        ({"command_prefix": ["cd", "there", "&&"]}, "more than set variables"),
        ({"a_later_rays_key": "x"}, "more than set variables"),
        ({"env_vars": {"NCCL_ALGO": "${OTHER}"}}, "expand NCCL_ALGO"),
        ({"env_vars": {"PYTHONHASHSEED": "1"}}, "its own PYTHONHASHSEED"),
    ],
)
def test_a_worker_that_needs_more_is_left_to_rays_own_script(node, context, why):
    node.install("ray/__init__.py", "")
    node.install("ray/_private/workers/setup_worker.py", "import json, sys; print(json.dumps(sys.argv[2:]))")
    node.serve("library")
    given = ["--a=b", f"--serialized-runtime-env-context={json.dumps(context)}", "--language=PYTHON"]
    assert node.worker(**context) == given
    assert [why in notice for notice in node.notices] == [True]


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("NCCL_SEEN", "which is read as library is imported"),
        ("LD_LIBRARY_PATH", "which a library may read as it loads"),
    ],
)
def test_a_variable_that_counts_at_import_gets_a_plain_start(node, name, why):
    node.serve("library")
    seen = node.report(env={name: "own"})
    assert not seen["forked"] and seen["same"]["env"][name] == "own" and seen["same"]["blocked"] == []
    assert node.notices == [f"a process starts without preloading: it has its own {name}, {why}"]
    assert node.report()["forked"]


def test_a_module_in_the_jobs_folder_still_wins(node):
    (node.folder / "library.py").write_text(LIBRARY + "SEEN = 'mine'")
    node.serve("library")
    assert node.report()["seen"] == "mine"
    assert "library.py in the job's folder" in node.notices[0]


@pytest.mark.parametrize(
    ("code", "why"),
    [
        ("import threading, time; threading.Thread(target=time.sleep, args=[600]).start()", "starts a thread"),
        ("import os; os.set_inheritable(os.open('/dev/zero', os.O_RDWR), True)", "keeps /dev/zero open"),
        ("import os; os.getenv('CUDA_VISIBLE_DEVICES')", "reads CUDA_VISIBLE_DEVICES, which Ray sets later"),
        ("import its_dependency", "fails with ModuleNotFoundError: No module named 'its_dependency'"),
        ("raise SystemExit(3)", "fails with SystemExit: 3"),
    ],
)
@pytest.mark.parametrize("groups", ["library,unfit,json", "library unfit json"])
def test_an_unfit_module_leaves_no_trace_and_those_before_it_are_kept(node, code, why, groups):
    node.install("unfit.py", f"import os; os.environ['TRACE'] = '1'\n{code}")
    node.serve(*groups.split())
    seen = node.report()
    assert seen["forked"] and seen["same"] == node.report(relayed=False)["same"]
    assert node.notices == [f"preloading stops short of unfit: its import {why}"]


@pytest.mark.parametrize("code", ["raise ValueError", "import os, time; time.sleep(0.3); os.kill(os.getpid(), 9)"])
def test_without_a_server_the_start_is_plain(node, code):
    assert not node.report()["forked"]
    node.install("fatal.py", code)
    node.serve("fatal")
    assert not node.report()["forked"]


def test_a_module_that_runs_a_program_as_it_is_imported_is_fit(node):
    node.install("runs.py", "import subprocess; subprocess.run(['true'])")
    node.serve("library", "runs")
    assert node.report()["forked"] and node.notices == []


RAY = """
import os, types
JobID = types.SimpleNamespace(from_int=int)
PlacementGroupID = types.SimpleNamespace(of=lambda _: types.SimpleNamespace(binary=lambda: seed or os.urandom(9)))
seed = None
PID, ENV = os.getpid(), dict(os.environ)  # Unwatched, as native code reads it.
JOB, RAYLET = ENV.get("RAY_JOB_ID"), ENV.get("RAY_RAYLET_PID")
def connect():
    if PID != os.getpid() and os.path.exists("forks-die"):
        os.abort()
_private = types.SimpleNamespace(
    utils=types.SimpleNamespace(get_visible_accelerator_ids=dict),
    worker=types.SimpleNamespace(
        connect=connect, global_worker=types.SimpleNamespace(original_visible_accelerator_ids={})
    ),
)
"""
RAYS_WORKER = """
import json, os, ray
ray._private.worker.connect()
assert not os.path.exists("fail-later")
print(json.dumps({"forked": ray.PID != os.getpid(), "job": ray.JOB, "raylet": ray.RAYLET}))
"""


@pytest.fixture
def ray_node(node):
    node.install("ray/__init__.py", RAY)
    node.install("ray/_private/workers/setup_worker.py", "import runpy, sys; runpy.run_path(sys.argv[1])")
    (node.folder / "report.py").write_text(RAYS_WORKER)
    return node


def test_ray_loads_with_the_first_jobs_id_and_another_jobs_worker_starts_by_itself(ray_node):
    ray_node.serve("ray")
    ray_node.env.update(RAY_JOB_ID="01000000", RAY_RAYLET_PID="7")
    assert ray_node.worker() == {"forked": True, "job": "01000000", "raylet": str(os.getpid())}
    ray_node.env.update(RAY_JOB_ID="02000000")
    assert ray_node.worker() == {"forked": False, "job": "02000000", "raylet": "7"}


def test_where_forked_workers_die_at_their_start_each_gets_a_plain_one_and_one_line_says_so(ray_node):
    (ray_node.folder / "forks-die").touch()
    ray_node.serve("ray")
    assert [ray_node.worker()["forked"] for _ in range(3)] == [False] * 3
    (notice,) = ray_node.notices
    assert "workers start without preloading" in notice and "signal 6" in notice
    assert ray_node.log.read_text().count(" for a Ray worker") == 1


def test_a_worker_that_fails_after_it_has_registered_is_not_run_twice(ray_node):
    (ray_node.folder / "fail-later").touch()
    ray_node.serve("ray")
    process = ray_node.start([sys.executable, ray_node.relay, "report.py"])
    assert process.communicate(timeout=60)[1].count("AssertionError") == 1 and process.returncode == 1
    assert ray_node.notices == []


def test_a_module_after_which_forks_would_draw_the_same_ids_is_left_out(ray_node):
    ray_node.install("draws.py", "import ray; ray.seed = b'once'")
    ray_node.serve("ray", "draws")
    assert ray_node.worker()["forked"]
    assert ["stops short of draws" in notice and "same ids" in notice for notice in ray_node.notices] == [True]


def test_a_ray_without_the_symbols_that_a_fork_needs_is_not_preloaded(ray_node):
    ray_node.install("ray/__init__.py", RAY.replace("global_worker=", "renamed="))
    ray_node.serve("ray,library")
    assert ray_node.worker()["job"] is None
    assert ["stops short of ray" in notice for notice in ray_node.notices] == [True]


ENGINE = """
import multiprocessing, os, signal, sys, time, library

def work(pipe):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(42))
    pipe.send(library.PID != os.getpid())
    pipe.close()
    time.sleep(600)

def start():
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=work, args=[theirs])
    process.start()
    theirs.close()
    forked = ours.recv()
    closed = ours.poll(60)
    process.terminate()
    process.join()
    return [forked, closed, process.exitcode]
"""
STARTS_ENGINES = """
import json, os, other, vllm.engine
if __name__ == "__main__":
    seen = [vllm.engine.start(), other.start()]
    os.environ.update(dict.fromkeys(["NCCL_SEEN"], "own"))
    print(json.dumps([*seen, vllm.engine.start()]))
"""


def test_what_vllm_spawns_is_forked_where_that_is_fit_and_behaves_as_its_child(node):
    for name, text in {"vllm/__init__.py": "", "vllm/engine.py": ENGINE, "other.py": ENGINE}.items():
        node.install(name, text)
    (node.folder / "report.py").write_text(STARTS_ENGINES)
    node.env["PYTHONDONTWRITEBYTECODE"] = "1"  # multiprocessing turns it into an option.
    node.serve("library,vllm", program="another")
    assert node.report() == [[True, True, 42], [False, True, 42], [False, True, 42]]
    assert node.notices == []


REGISTRY = """
import os, subprocess, sys, library
_SUBPROCESS_COMMAND = [sys.executable, "-m", "vllm.model_executor.models.registry"{more}]
def inspect():
    return subprocess.check_output(_SUBPROCESS_COMMAND, input="model", text=True).split()
if __name__ == "__main__":
    print(input(), library.PID != os.getpid())
"""


@pytest.mark.parametrize(("more", "forked"), [("", "True"), (", '--of-a-later-vllm'", "False")])
def test_vllms_look_at_a_model_is_forked_if_its_command_is_the_one_that_we_know(node, more, forked):
    node.install("vllm/model_executor/models/registry.py", REGISTRY.format(more=more))
    code = "import json; from vllm.model_executor.models import registry; print(json.dumps(registry.inspect()))"
    (node.folder / "report.py").write_text(code)
    node.serve("library,vllm.model_executor.models.registry")
    assert node.report() == ["model", forked]


def test_a_program_that_is_a_file_finds_itself_as_a_plain_one_does(node):
    (node.folder / "deeper").mkdir()
    (node.folder / "deeper/main.py").write_text(REPORT)
    file = str(node.folder / "deeper/main.py")
    node.serve("library", program=file)
    seen = node.report(file, "a=b")
    assert seen["forked"] and seen["same"] == node.report(file, "a=b", relayed=False)["same"]


def test_a_program_that_sets_a_variable_before_its_imports_gets_a_fresh_python(node):
    (node.folder / "report.py").write_text("import os\nos.environ['NCCL_SEEN'] = 'mine'\n" + REPORT)
    node.serve("library")
    assert node.report()["seen"] == "mine"
    why = "report.py:2 sets NCCL_SEEN, which is read as library is imported"
    assert node.notices == [f"every process starts without preloading: {why}"]


def test_a_relay_that_gave_up_is_not_served_later(node):
    node.install("slow.py", "import os, time\nwhile not os.path.exists('go'): time.sleep(0.01)")
    node.serve("library", "slow")
    Path(node.relay).write_text(Path(node.relay).read_text().replace("PATIENCE_S = 300", "PATIENCE_S = 0.1"))
    assert not node.report()["forked"]
    (node.folder / "go").touch()
    assert wait_for(lambda: node.notices) == ["a process starts without preloading: it did not wait for the imports"]
    assert "forked" not in node.log.read_text()


@pytest.mark.parametrize("sent", [b"", b"\nnot JSON\n", b'\n{"arguments": []}\n', b"\n[1]\n"])
def test_a_broken_request_harms_no_other(node, sent):
    node.serve("library")
    node.report()
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(f"{node.private}/socket")
        client.recv(100)
        socket.send_fds(client, [sent], [0, 1, 2])
    assert node.report()["forked"]


@pytest.mark.parametrize(
    ("code", "exit_code", "errors"),
    [
        ("import atexit, sys; atexit.register(sys.stderr.write, 'at exit'); sys.exit(7)", 7, "at exit"),
        ("raise ValueError('why')", 1, "ValueError: why\n"),
        ("import os; os.kill(os.getpid(), 9)", -signal.SIGKILL, ""),
        ("import os; os.kill(os.getpid(), 15)", -signal.SIGTERM, ""),
    ],
)
def test_the_relay_ends_as_its_process_does(node, code, exit_code, errors):
    node.serve()
    process = node.program(code)
    assert process.communicate(timeout=60)[1].endswith(errors) and process.returncode == exit_code
    assert "forked" in node.log.read_text()


def test_a_signal_reaches_the_process_and_a_kill_ends_it(node):
    node.serve()
    code = f"import signal, sys; signal.signal(15, lambda *_: sys.exit(42)); {WAIT}"
    asked, killed = node.program(code), node.program(code)
    pids = [int(process.stdout.readline()) for process in (asked, killed)]
    # Ray kills a worker's group, and the agent finds its own by descent.
    assert [(os.getpgid(pid), read_process(pid).parent) for pid in pids] == [(pid, node.server.pid) for pid in pids]
    killed.kill()
    wait_for(lambda: gone(pids[1]))
    node.server.terminate()  # As Slurm would.
    asked.terminate()
    assert asked.wait(60) == 42


def test_a_process_outlives_the_server_and_is_never_taken_for_a_success(node):
    node.serve()
    process = node.program(WAIT)
    pid = int(process.stdout.readline())
    try:
        node.server.kill()
        node.server.wait()
        assert not node.report()["forked"]
        assert not gone(pid) and process.poll() is None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    assert "exit code was lost" in process.communicate(timeout=60)[1] and process.returncode == 1


def test_a_workers_runtime_env_does_not_stay_in_ps(node):
    node.serve()
    (node.folder / "worker.py").write_text(WAIT)
    context = '--serialized-runtime-env-context={"env_vars": {"WANDB_API_KEY": "secret"}}'
    process = node.start([sys.executable, node.relay, "worker.py", context])
    pid = int(process.stdout.readline())
    try:
        wait_for(lambda: read_process(process.pid).name == relay.RELAY_NAME)
        assert Path(f"/proc/{process.pid}/cmdline").read_text().rstrip("\0") == relay.RELAY_NAME
        assert "secret" not in Path(f"/proc/{pid}/cmdline").read_text()
    finally:
        os.kill(pid, signal.SIGKILL)


def test_the_kernels_order_of_killing_carries_over(node):
    node.serve()
    (node.folder / "program.py").write_text("print(open('/proc/self/oom_score_adj').read())")
    script = 'echo 1000 > /proc/self/oom_score_adj; exec "$@"'
    process = node.start(["sh", "-c", script, "-", sys.executable, node.relay, "--program", "-m", "program"])
    assert int(process.communicate(timeout=60)[0]) == 1000 and "forked" in node.log.read_text()


def test_each_child_seeds_and_sizes_the_libraries_for_itself(node):
    calls = "import os, types\nCALLS = [os.environ['OMP_NUM_THREADS']]\nset_num_threads = CALLS.append\n"
    node.install("torch.py", calls + "default_generator = types.SimpleNamespace(seed=lambda: CALLS.append('seed'))")
    ray_does = "os.environ['OMP_NUM_THREADS'] = '5'; os.environ['OMP_NUM_THREADS'] = '6'"
    (node.folder / "report.py").write_text(f"import json, os, torch; {ray_does}; print(json.dumps(torch.CALLS))")
    node.serve("torch", program="another")
    assert node.worker() == ["1", "seed", 5]
    assert node.worker(env_vars={"OMP_NUM_THREADS": "3"}) == ["1", 3, "seed"]
    assert node.report() == ["1", len(os.sched_getaffinity(0)), "seed"]


def test_real_numpy_draws_its_own_numbers_with_the_threads_that_are_asked_for(node):
    pytest.importorskip("numpy")
    (node.folder / "report.py").write_text(
        "import json, os, numpy; square = numpy.random.rand(300, 300); square @ square\n"
        "print(json.dumps([square[0, 0], len(os.listdir('/proc/self/task'))]))"
    )
    node.serve("numpy.random")
    envs = [{"OMP_NUM_THREADS": str(count)} for count in (1, min(2, len(os.sched_getaffinity(0))))]
    forked, plain = ([node.report(env=env, relayed=relayed) for env in envs] for relayed in (True, False))
    assert forked[0][0] != forked[1][0] and node.notices == []
    assert [threads for _, threads in forked] == [threads for _, threads in plain]
