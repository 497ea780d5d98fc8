"""The environment of the job's processes on one node."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from rdma_launch import guard
from rdma_launch.agent import compiler_cache
from rdma_launch.agent.engines import engine_addresses, engine_defaults, fit_for_ray
from rdma_launch.agent.scratch import Scratch
from rdma_launch.container.gpu_driver import amd_gpus, with_the_driver
from rdma_launch.container.host_verbs import with_borrowed_verbs
from rdma_launch.container.python_path import before_the_images
from rdma_launch.run.plan import Plan
from rdma_launch.verl_plugin import EVENTS_VARIABLE, RESUMING_MODULE, SAVE_ON_REQUEST_MODULE, STOP_VARIABLE
from rdma_launch.withheld import CARRIER_PREFIX

PLUGIN_MODULE = "rdma_launch.verl_plugin.register"

# They would tie the job to another Ray cluster. A token in the variable beats the one in our file.
_OTHER_RAY = (
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN",
    "RAY_REDIS_ADDRESS",
    "RAY_API_SERVER_ADDRESS",
    "RAY_JOB_ID",
    "RAY_RAYLET_PID",
)
_PROXIES = ("http", "https", "all", "grpc")


def job_environment(
    plan: Plan, scratch: Scratch, inherited: Mapping[str, str], derived: Mapping[str, str], stated: Mapping[str, str]
) -> dict[str, str]:
    """Defaults, then the shell's, then what the kit derived, then what the site and the job state."""
    env = {name: str(scratch.cache / folder) for name, folder in compiler_cache.FOLDER_OF.items()}
    env.update(PYTHONUNBUFFERED="1", PYTHONFAULTHANDLER="1", **engine_defaults(plan))
    env.update({name: value for name, value in inherited.items() if _is_handed_down(name)})
    env.pop("SLURM_GPUS_PER_SOCKET", None)  # Meant for our step alone: Slurm refuses it beside a type of GPU.
    if plan.runner == "ray":
        env = fit_for_ray(env, plan.uses_gpus and amd_gpus())
    if "CUDA_VISIBLE_DEVICES" in env or plan.verl_on_cpu:
        env.pop("ROCR_VISIBLE_DEVICES", None)  # Slurm sets both, which VERL refuses.
    if plan.verl_on_cpu:
        env.pop("CUDA_VISIBLE_DEVICES", None)  # Ray would hold its pretend GPUs against this list.
        env.update(VERL_PLATFORM="cpu", VERL_ENGINE_DEVICE="cuda")
    env.update(PATH=_path_to_this_python(env.get("PATH", os.defpath)), PWD=plan.workdir, TMPDIR=str(scratch.temp))
    env["VERL_FILE_LOGGER_PATH"] = str(scratch.verl_metrics)
    env.update({STOP_VARIABLE: str(scratch.stop_request), EVENTS_VARIABLE: str(scratch.events)})
    env["RDMA_LAUNCH_PYTHON"] = sys.executable  # In a container, the script's is another.
    if address := derived.get("RDMA_LAUNCH_NODE_ADDRESS"):
        env.update(engine_addresses(address))
    env.update(derived)
    env.update(stated)
    if not env.get("WANDB_RUN_ID"):
        env.pop("WANDB_RUN_ID", None)  # W&B refuses an empty one.
    if plan.container:
        env.update(with_the_driver(env))
        env.update(before_the_images(stated, inherited))
    if plan.container and plan.container.host_verbs:
        env.update(with_borrowed_verbs(env))
    if plan.verl or plan.verl_plugin or any(word.startswith("rdma_launch.") for word in plan.command):
        _extend(env, "PYTHONPATH", str(scratch.kit), os.pathsep)
    _extend(env, "PYTHONPATH", str(scratch.kit / guard.FOLDER), os.pathsep)
    if plan.verl_plugin:
        _extend(env, "VERL_USE_EXTERNAL_MODULES", PLUGIN_MODULE, ",")
    if plan.verl:
        _extend(env, "VERL_USE_EXTERNAL_MODULES", RESUMING_MODULE, ",")
    if plan.verl and plan.retries and plan.runner == "ray":
        _extend(env, "VERL_USE_EXTERNAL_MODULES", SAVE_ON_REQUEST_MODULE, ",")
    return env


def exempt_from_proxy(env: Mapping[str, str], hosts: Iterable[str]) -> dict[str, str]:
    """Rollout servers speak HTTP and Ray speaks gRPC, and a proxy cannot reach the job's nodes for them."""
    if not any(env.get(name) for scheme in _PROXIES for name in (f"{scheme}_proxy", f"{scheme.upper()}_PROXY")):
        return {}
    ours = ["localhost", "127.0.0.1", *hosts]

    def extended(*names: str) -> str:
        # Most programs read the second spelling only when the first is unset, and some do the reverse.
        listed = [host.strip() for name in names for host in env.get(name, "").split(",")]
        return "*" if "*" in listed else ",".join(dict.fromkeys(filter(None, [*listed, *ours])))

    spellings = ("no_proxy", "NO_PROXY")
    return {**dict.fromkeys(spellings, extended(*spellings)), "no_grpc_proxy": extended("no_grpc_proxy", *spellings)}


def _is_handed_down(name: str) -> bool:
    # The plan has put each withheld secret where the program is to find it.
    return name not in _OTHER_RAY and not name.startswith(CARRIER_PREFIX)


def _extend(env: dict[str, str], name: str, first: str, separator: str) -> None:
    env[name] = separator.join(filter(None, [first, env.get(name)]))


def _path_to_this_python(path: str) -> str:
    """Makes `python` in a command mean the job's Python, as activating its environment would."""
    folder = Path(sys.executable).parent
    found = shutil.which("python3", path=path)
    return path if found and Path(found).parent == folder else f"{folder}{os.pathsep}{path}"
