"""What the training program of a script runs in: its container, its Python, its variables and its set-up."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from rdma_launch.container import Bind
from rdma_launch.errors import InputError
from rdma_launch.from_script import gaps
from rdma_launch.from_script.draft import Draft
from rdma_launch.from_script.gaps import Program, ScriptFacts
from rdma_launch.from_script.wrappers import Unwrapped
from rdma_launch.job.load import is_placeholder
from rdma_launch.job.source import parse, read_file
from rdma_launch.util.values import Value

_SET_BY_THE_LAUNCHER = re.compile(
    r"RAY_ADDRESS|MASTER_(ADDR|PORT)|(NODE_|LOCAL_)?RANK|WORLD_SIZE|CUDA_VISIBLE_DEVICES|VERL_FILE_LOGGER_PATH"
)
_DERIVED = re.compile(r"NCCL_IB_(HCA|GID_INDEX|TC)|(NCCL|GLOO)_SOCKET_IFNAME")
# Wrappers' options that the job file carries, or whose work the launcher does.
_ACCOUNTED_FOR = re.compile(
    r"--(container-(image|mounts)|bind|nv|env|runtime-env(-json)?|address|no-wait|overlap|ntasks.*|node(s|list))"
    r"|-[BNnw]"
)
# The options of `uv run` that choose what is installed.
_ALSO_FOR_UV_SYNC = ("--frozen", "--locked", "--all-packages", "--all-extras", "--extra", "--group", "--package")
_EXTENDS_PYTHON_PATH = re.compile(
    r'export PYTHONPATH=(?:"\$\{PYTHONPATH\}":([\w./:-]+)|([\w./:-]+):"\$\{PYTHONPATH\}")'
)


def put_container(draft: Draft, launch: Unwrapped, program: Program) -> None:
    """Give the draft the image and mounts of the script's srun or apptainer, and note their other options."""
    place = program.place
    pyxis = {it: draft.take(f"sbatch.container-{it}") for it in ("image", "mounts")}
    images = launch.given("srun", "--container-image") or list(filter(None, [pyxis["image"]]))
    mounts = [*launch.given("apptainer", "-B", "--bind"), *launch.given("srun", "--container-mounts"), pyxis["mounts"]]
    if image := launch.image or "".join(images[-1:]):
        is_file = launch.image or image.endswith(".sqsh")
        if draft.put("container.image", Value(program.whole(image) if is_file else image, place)):
            draft.put("container.runtime", Value("apptainer" if launch.image else "pyxis", place))
            listed = [Value(mount, place) for text in mounts for mount in (text or "").split(",") if mount]
            draft.put_list("container.mounts", listed)
    for wrapper in ("srun", "apptainer", "ray"):
        for option in dict(launch.options.get(wrapper, [])):
            if option == "--env-file" or (option == "--export" and "=" in "".join(launch.given(wrapper, option))):
                draft.findings.give_up(place, f"the variables in `{option}` of `{wrapper}`", "Put them under `env`.")
            elif not _ACCOUNTED_FOR.fullmatch(option):
                draft.findings.leave(place, f"`{option}` of `{wrapper}`")


def put_python(draft: Draft, launch: Unwrapped, program: Program) -> None:
    """Give the draft the Python that the script names by its path, or that `uv run` would use."""
    python = launch.words[0] if launch.is_python and "/" in launch.words[0] else None
    if "uv" in launch.options:
        chosen = [word for option in launch.options["uv"] if option[0] in _ALSO_FOR_UV_SYNC for word in option if word]
        sync = gaps.filled(" ".join(["uv", "sync", *chosen]), "…")
        fix = f"Run `{draft.findings.without_secrets(sync)}` once, and set `python` to that project's .venv/bin/python."
        draft.findings.leave(program.place, "`uv run`", fix)
        if not python and os.path.exists(program.folder / ".venv/bin/python"):
            python = ".venv/bin/python"
    if python:
        draft.put("python", Value(program.whole(python), program.place))


def put_code_folder(draft: Draft, launch: Unwrapped, program: Program, job_folder: Path) -> None:
    """Put the program's folder on PYTHONPATH if `python -m` found a checkout there. The job starts in its own."""
    module = next((after for word, after in zip(launch.words, launch.words[1:], strict=False) if word == "-m"), "")
    inside = [*launch.given("srun", "--container-workdir"), *launch.given("apptainer", "--pwd", "--cwd")]
    folder = inside[-1] if inside else str(program.folder)
    if not (launch.is_python and module and gaps.known(module + folder)):
        return
    on_this_host, top = _behind_mounts(folder, draft), module.partition(".")[0]
    holds_it = any(os.path.exists(on_this_host / name) for name in (top, f"{top}.py"))
    if not holds_it or os.path.realpath(on_this_host) == os.path.realpath(job_folder):
        return
    exported = any("PYTHONPATH" in str(line.content) for line in draft.items("setup"))
    if exported and not draft.keys.keys() & {"container.image", "env.PYTHONPATH"}:
        # `env` would undo what `setup` exports.
        line = Value(f'export PYTHONPATH={shlex.quote(folder)}:"${{PYTHONPATH}}"', program.place)
        draft.put_list("setup", [*draft.items("setup"), line])
    else:
        entries = dict.fromkeys(filter(None, [folder, *(draft.take("env.PYTHONPATH") or "").split(":")]))
        draft.put("env.PYTHONPATH", Value(":".join(entries), program.place))


def _behind_mounts(folder: str, draft: Draft) -> Path:
    for mount in draft.items("container.mounts"):
        if is_placeholder(mount):
            continue
        bind = Bind.parse(str(mount.content), Path.cwd())
        if Path(folder).is_relative_to(bind.target):
            return Path(bind.source, os.path.relpath(folder, bind.target))
    return Path(folder)


def put_environment(draft: Draft, launch: Unwrapped, program: Program) -> None:
    """Give the draft the program's variables and `setup`, but for those that the launcher sets."""
    listed = (it for text in launch.given("apptainer", "--env") for it in re.split(r",(?=\w+=)", text))
    pairs = [it.partition("=")[::2] for it in listed]
    added = {**dict(pairs), **dict(_ray_variables(launch, program, draft.findings)), **launch.env}
    env = {**program.env, **{name: (text, program.place) for name, text in added.items()}}
    for name, (text, _) in env.items():
        draft.findings.watch(name, text)
    for name, (text, place) in env.items():
        if _SET_BY_THE_LAUNCHER.fullmatch(name):
            draft.findings.leave(place, f"`{name}`, which the launcher sets")
        elif draft.put(f"env.{name}", Value(text, place)) and _DERIVED.fullmatch(name):
            message = f"{name} is to win over what the launcher derives on each node"
            draft.findings.assume(place, message, "Remove it, unless `probe` gets it wrong.")
    setup = draft.findings.setup
    lines = [(line, at) for line, at in setup if not _SET_BY_THE_LAUNCHER.match(line.removeprefix("export "))]
    if "container.image" in draft.keys and "env.PYTHONPATH" not in draft.keys:
        # An image's own path would replace what `setup` exports, but stays behind what `env` gives.
        extending = [(found, at) for line, at in lines if (found := _EXTENDS_PYTHON_PATH.fullmatch(line))]
        if extending:
            path = ":".join(found[1] or found[2] for found, _ in reversed(extending))
            draft.put("env.PYTHONPATH", Value(path, extending[-1][1]))
        lines = [(line, at) for line, at in lines if not _EXTENDS_PYTHON_PATH.fullmatch(line)]
    draft.put_list("setup", [Value(line, at) for line, at in lines])


def _ray_variables(launch: Unwrapped, program: Program, findings: ScriptFacts) -> Iterator[tuple[str, str]]:
    for option, text in launch.options.get("ray", []):
        if not option.startswith("--runtime-env"):
            continue
        parts = None
        with contextlib.suppress(InputError, ValueError):
            parts = (parse(text, option) if option.endswith("json") else read_file(program.folder / text)).content
        if not isinstance(parts, dict):
            findings.give_up(program.place, f"`{option}`, which cannot be read here", "Put its `env_vars` under `env`.")
            continue
        for key, part in parts.items():
            if key == "env_vars" and isinstance(part.content, dict):
                yield from ((name, it.content) for name, it in part.content.items() if isinstance(it.content, str))
            else:
                findings.leave(program.place, f"`{key}` of Ray's runtime environment")
