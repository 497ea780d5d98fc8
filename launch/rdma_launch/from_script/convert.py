"""Turns what a script would do, and what its #SBATCH lines ask for, into a job's keys."""

import contextlib
import functools
import glob
import math
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from rdma_launch.errors import InputError
from rdma_launch.from_script import gaps
from rdma_launch.from_script.draft import Draft, bears_on_training, flow
from rdma_launch.from_script.environment import put_code_folder, put_container, put_environment, put_python
from rdma_launch.from_script.gaps import UNRESOLVED, Program, ScriptFacts
from rdma_launch.from_script.hydra_program import HydraProgram, hydra_program
from rdma_launch.from_script.reader import ADD_TO_SETUP, GIVE_INPUTS, Reader, script_text
from rdma_launch.from_script.wrappers import OVERRIDE, Unwrapped, unwrap
from rdma_launch.job.load import is_placeholder, placeholder
from rdma_launch.util.secrets import named_words
from rdma_launch.util.values import Place, Value
from rdma_launch.verl.overrides import parse_value, plain_text
from rdma_launch.verl.pools import allocation_for, gpus_needed, pools_of, separate_pools

_VERLS_GPUS = "8"
_MOST_OTHER_READINGS = 40
_NOT_NEEDED = {
    r"ray (start|stop|status)": "The launcher starts and stops Ray.",
    r"ulimit": "The launcher raises the soft limits.",
}

_SHORT = {
    "A": "account",
    "a": "array",
    "b": "begin",
    "C": "constraint",
    "c": "cpus-per-task",
    "D": "chdir",
    "d": "dependency",
    "e": "error",
    "G": "gpus",
    "H": "hold",
    "i": "input",
    "J": "job-name",
    "L": "licenses",
    "M": "clusters",
    "m": "distribution",
    "N": "nodes",
    "n": "ntasks",
    "o": "output",
    "p": "partition",
    "q": "qos",
    "s": "oversubscribe",
    "t": "time",
    "W": "wait",
    "w": "nodelist",
    "x": "exclude",
}
_RENAMED = {"job-name": "name", "mem": "memory", **{key: key for key in ("time", "partition", "account", "qos")}}
_GPUS = re.compile(r"(?:([\w.-]+):)??([0-9]{1,6})")

_NAMES_A_PATH = re.compile(r"[._](path|dir|files)$")
_WORKERS_BY_UV = re.compile(r"""([\w.+]*\.runtime_env\.py_executable)=['"]?(\S*/)?uv\s""")


def convert(script: Path, arguments: Sequence[str], environ: Mapping[str, str], job_folder: Path) -> Draft:
    """Return the job that the script stands for. What hangs on a guess about the script gets a placeholder."""
    read = functools.partial(_converted, script_text(script), script, arguments, environ, job_folder)
    draft = read(ScriptFacts())
    other_ways = [(place, way) for place, ways in draft.findings.guesses.items() for way in range(1, ways)]
    for place, way in other_ways[:_MOST_OTHER_READINGS]:
        with contextlib.suppress(InputError):
            _add_placeholders_for_differences(draft, read(ScriptFacts(other_way=(place, way))), place)
    for place, _ in other_ways[_MOST_OTHER_READINGS:][:1]:
        draft.findings.give_up(place, "from here on, too many conditions cannot be told")
    return draft


def _add_placeholders_for_differences(draft: Draft, other: Draft, guess: Place) -> None:
    if other.trains < draft.trains:
        return  # A way on which the script does not train is not the one that its user means.
    draft.findings.secrets.update(other.findings.secrets)
    ours, theirs = ({key: flow(value) for key, value in it.keys.items()} for it in (draft, other))
    theirs.update(dict.fromkeys(other.placeholders, "…"))
    differing = [key for key in {**ours, **theirs} if ours.get(key) != theirs.get(key)]
    differing = [key for key in differing if bears_on_training(key) and key not in draft.placeholders]
    if ("command" in ours) != ("command" in theirs):
        draft.findings.give_up(guess, "which program trains hangs on this condition, which cannot be told from here")
        return
    for key in differing:
        values = " or ".join(f"`{it[key]}`" if key in it else "not given" for it in (ours, theirs))
        why = f"it is {values}, by a condition that cannot be told from here"
        draft.placeholders[key] = draft.placeholder_for(key, guess, why)


def _converted(
    text: str,
    script: Path,
    arguments: Sequence[str],
    environ: Mapping[str, str],
    job_folder: Path,
    findings: ScriptFacts,
) -> Draft:
    keys = _sbatch_keys(text, str(script), findings)
    Reader(findings, environ, _slurm_variables(keys)).read(text, str(script), arguments)
    program, launch = _training(findings, script)
    draft = Draft(findings, script, launch.trains)
    for key, value in keys.items():
        draft.put(key, value)
    put_container(draft, launch, program)
    put_environment(draft, launch, program)
    launch.words = _without_uv(launch.words, program, findings)
    trainer = hydra_program(launch, program)
    overrides = trainer.overrides if trainer else [it for it in launch.words if OVERRIDE.match(it)]
    given = _parse_overrides(overrides, program, findings)
    stated = {key: value for key, (_, value) in given.items() if isinstance(value.content, str)}
    taken = _sizes(draft, launch, trainer, stated, program.place) | _name(draft, stated)
    if "torchrun" in launch.options:
        draft.put("runner", Value("torchrun", program.place))
    put_python(draft, launch, program)
    moved = os.path.realpath(program.folder) != os.path.realpath(job_folder)
    put_code_folder(draft, launch, program, job_folder)
    if trainer is None:
        _command(draft, launch, program, moved)
    else:
        _entry_and_config(draft, trainer, program, moved)
        for key, (prefix, value) in given.items():
            if key not in taken:
                draft.put(f"verl.{prefix}{key}", _rebased(key, value, program) if moved else value)
        if "trainer.logger" not in given and any(name.startswith("WANDB_") for name in program.env):
            # VERL logs to W&B unasked, and the launcher does not.
            loggers = [Value(name, program.place) for name in ("console", "wandb")]
            draft.put("verl.trainer.logger", Value(loggers, program.place))
    if moved:
        where = f"the script runs in {program.folder}, and the job in its file's folder"
        message = f"{where}; the paths found were made whole"
        findings.assume(program.place, message, "If its code or other paths are relative, keep the job file there.")
    return draft


def _slurm_variables(keys: Mapping[str, Value]) -> dict[str, str]:
    names = {"nodes": "NNODES JOB_NUM_NODES", "gpus_per_node": "GPUS_PER_NODE GPUS_ON_NODE", "name": "JOB_NAME"}
    names["cpus_per_node"] = "CPUS_PER_TASK CPUS_ON_NODE"
    stated = {f"SLURM_{name}": str(keys[key].content) for key in keys.keys() & names for name in names[key].split()}
    exported = str(keys["sbatch.export"].content) if "sbatch.export" in keys else ""
    stated.update(re.findall(r"(?:^|,)(\w+)=([^,]*)", exported))
    return {**stated, "SLURM_SUBMIT_DIR": os.getcwd()}


def _training(findings: ScriptFacts, script: Path) -> tuple[Program, Unwrapped]:
    """Return the program that trains, and note every other."""
    launches = [(program, unwrap(program.words)) for program in findings.programs]
    surest = max(launches, key=lambda it: it[1].trains, default=None)
    chosen = surest if surest and surest[1].trains else next((it for it in reversed(launches) if it[1].is_python), None)
    if chosen is None:
        if hidden := next((it for it in findings.programs if not gaps.known(it.words[0])), None):
            why = gaps.why_unknown(hidden.words[0])
            raise hidden.place.error(f"cannot tell which program this is: {why}", GIVE_INPUTS)
        fix = "Give a script that starts Python, torchrun or `ray job submit`."
        raise InputError.of("found no command that trains", fix, str(script))
    for program, launch in launches:
        if program is chosen[0]:
            continue
        if launch.trains == chosen[1].trains > 0:
            fix = "A job holds one. For several, see `submit --sweep`."
            findings.leave(program.place, "a further training run", fix)
        else:
            fix = next((it for title, it in _NOT_NEEDED.items() if re.fullmatch(title, launch.title)), ADD_TO_SETUP)
            note = findings.give_up if launch.title == "eval" else findings.leave
            note(program.place, f"`{launch.title or program.words[0]}`", fix)
    return chosen


def _entry_and_config(draft: Draft, trainer: HydraProgram, program: Program, moved: bool) -> None:
    for key, text in (("entry", trainer.entry), ("config", trainer.config)):
        if text and gaps.known(text) and text.endswith((".py", ".yaml")):
            text = program.whole(text)
            if not moved and Path(text).is_relative_to(program.folder):
                text = os.path.relpath(text, program.folder)
                # A config without a folder could be taken for a name.
                text = text if "/" in text else f"./{text}"
        if text:
            draft.put(key, Value(text, program.place))


def _sizes(
    draft: Draft, launch: Unwrapped, trainer: HydraProgram | None, stated: Mapping[str, Value], at: Place
) -> set[str]:
    """Put `nodes` and `gpus_per_node`. Return the keys of VERL's that they now stand for."""
    settings = {key: str(value.content) for key, value in stated.items()}
    on_cpu = settings.get("trainer.device") == "cpu"
    if trainer and (trainer.entry or trainer.config) and "trainer.nnodes" not in stated and "nodes" not in draft.keys:
        fix = "Counts in the program's config are not read: check `nodes`."
        draft.findings.assume(at, "the job needs one node", fix)
    if not on_cpu and separate_pools(settings, int(_VERLS_GPUS)):
        _sizes_for_pools(draft, settings, at)
        return set()
    taken = set()
    for key, verls, option in (
        ("nodes", "trainer.nnodes", "--nnodes"),
        ("gpus_per_node", "trainer.n_gpus_per_node", "--nproc-per-node"),
    ):
        value = stated.get(verls) or next((Value(it, at) for it in launch.given("torchrun", option)), None)
        if key == "gpus_per_node" and on_cpu:
            continue
        if key not in draft.keys and value:
            draft.put(key, value)
        if key == "gpus_per_node" and key not in {*draft.keys, *draft.placeholders} and (launch.trains or trainer):
            draft.put(key, Value(_VERLS_GPUS, at))
            draft.findings.assume(at, f"a node has {_VERLS_GPUS} GPUs", "Check `gpus_per_node`.")
        if value and (not str(value.content).isdigit() or value.content == draft.keys.get(key, value).content):
            taken.add(verls)
    return taken


def _sizes_for_pools(draft: Draft, settings: Mapping[str, str], at: Place) -> None:
    """Size the job to hold every pool, whose own counts stay under `verl`. What #SBATCH lines ask for wins."""
    asked = {key: int(str(draft.keys[key].content)) for key in ("nodes", "gpus_per_node") if key in draft.keys}
    nodes, gpus = allocation_for(settings, asked.get("gpus_per_node") or None)
    pools = pools_of(settings, nodes, gpus)
    if "nodes" in asked:
        nodes, gpus = asked["nodes"], gpus_needed(pools, asked["nodes"])
    for key, count in (("nodes", nodes), ("gpus_per_node", gpus)):
        if key not in asked:
            draft.put(key, Value(str(count), at))
    if len(asked) < 2:
        shares = " and ".join(f"{pool.gpus} for `{pool.key}`" for pool in pools)
        message = f"{nodes} node(s) of {gpus} GPUs are to hold the pools: {shares}"
        draft.findings.assume(at, message, "Check `nodes` and `gpus_per_node` against your nodes.")


def _name(draft: Draft, stated: Mapping[str, Value]) -> set[str]:
    """Put `name`. Return the key of VERL's that it now stands for."""
    experiment = stated.get("trainer.experiment_name")
    if not experiment or "name" in draft.keys:
        return set()
    if not gaps.known(text := str(experiment.content)):
        draft.findings.leave(experiment.place, f"a part of the name: {gaps.why_unknown(text)}")
    name = gaps.filled(text, "").strip("_-./ ")
    if name and "${" not in name and draft.put("name", Value(name, experiment.place)):
        return {"trainer.experiment_name"}
    return set()


def _command(draft: Draft, launch: Unwrapped, program: Program, moved: bool) -> None:
    words = ["python", *launch.words[1:]] if launch.is_python else launch.words
    kept: list[Value] = []
    for option, word in named_words(words):
        if moved and gaps.known(word) and "=" not in word and os.path.lexists(program.folder / word) and kept and word:
            word = program.whole(word)
        if word and not gaps.as_bash_sees(word) and not option:
            # As with `$EXTRA_ARGS`, bash would pass nothing.
            draft.findings.leave(program.place, f"an argument: {gaps.why_unknown(word)}", GIVE_INPUTS)
        elif _shell_may_expand(word, program.folder):
            why = f"the script has `{word}`, which a shell may expand and the job will not"
            kept.append(draft.placeholder_for("command", program.place, why))
        else:
            kept.append(Value(word, program.place, quoted=not word))
    draft.put_list("command", kept)
    if "torchrun" not in launch.options and not launch.trains:
        draft.findings.assume(program.place, "the program runs once, on Ray", "If it needs no Ray, set `runner`.")


def _shell_may_expand(word: str, folder: Path) -> bool:
    if "=" in word or not gaps.known(word):
        return False
    is_a_pattern = re.search(r"[*?]", word) and next(glob.iglob(word, root_dir=folder), None)
    return bool(is_a_pattern or re.fullmatch(r"[\w./-]*\{[\w./-]*(,|\.\.)[\w.,/-]*\}[\w./{},-]*", word))


def _sbatch_keys(script: str, file: str, findings: ScriptFacts) -> dict[str, Value]:
    """Return the job's keys from the #SBATCH lines. Options that have no key are under `sbatch.NAME`."""
    given = dict(_sbatch_options(script, file, findings))
    keys = {key: given.pop(option) for option, key in _RENAMED.items() if option in given}

    def count(option: str, default: int) -> int:
        found = re.fullmatch(r"([1-9][0-9]{0,5})(-[0-9]+)?", str(given[option].content)) if option in given else None
        return int(found[1]) if found else default

    nodes = count("nodes", 1)
    tasks = count("ntasks-per-node", count("tasks-per-node", max(1, count("ntasks", 1) // nodes)))
    for option in ("ntasks", "ntasks-per-node", "tasks-per-node"):
        given.pop(option, None)
    if count("nodes", 0):
        keys["nodes"] = Value(str(nodes), given.pop("nodes").place)
    if cpus := count("cpus-per-task", 0):
        keys["cpus_per_node"] = Value(str(tasks * cpus), given.pop("cpus-per-task").place)
    for option in ("gres", "gpus-per-node", "gpus-per-task", "gpus"):
        text = str(given[option].content) if option in given else ""
        mixed = re.search(r"(?:^|,)gpu:([^,]+)", text) if option == "gres" else None
        if found := _GPUS.fullmatch(mixed[1] if mixed else text):
            place = given[option].place if mixed and "," in text else given.pop(option).place
            gpus = int(found[2])
            per_node = {"gpus-per-task": gpus * tasks, "gpus": math.ceil(gpus / nodes)}.get(option, gpus)
            keys["gpus_per_node"] = Value(str(per_node), place)
            if found[1]:
                keys["gpu_type"] = Value(found[1], place)
    return {**keys, **{f"sbatch.{option}": value for option, value in given.items()}}


def _sbatch_options(script: str, file: str, findings: ScriptFacts) -> Iterator[tuple[str, Value]]:
    begun = False
    for number, line in enumerate(script.split("\n"), 1):
        place = Place(file, number)
        begun |= bool(re.match(r"\s*[^#\s]", line))
        if not re.match(r"#SBATCH\s", line):
            continue
        if begun:
            findings.leave(place, "an #SBATCH line after the first command, which Slurm ignores too")
            continue
        try:
            words = shlex.split(re.sub(r"\s#[^'\"]*$", "", line))[1:]
        except ValueError:
            words = shlex.split(line[1:].partition(" #")[0].replace("'", "").replace('"', "").replace("\\", ""))[1:]
        while words:
            word = words.pop(0)
            short = _SHORT.get(word[1:2], ""), word[2:], word[2:]
            name, equals, text = word[2:].partition("=") if word.startswith("--") else short
            if not word.startswith("-") or not name:
                fix = "Give options by their long names, under `sbatch`."
                findings.leave(place, "the rest of this #SBATCH line", fix)
                break
            if not equals:
                text = words.pop(0) if words and not words[0].startswith("-") else "true"
            yield name, Value(text, place)


def _without_uv(words: Sequence[str], program: Program, findings: ScriptFacts) -> list[str]:
    """Leave out the override that has Ray start each worker through uv."""
    kept = []
    for word in words:
        if found := _WORKERS_BY_UV.match(word):
            place = findings.place_of(found[1], program.place)
            findings.leave(place, "`py_executable`, which starts uv", "Ray's workers get the job's `python`.")
        else:
            kept.append(word)
    return kept


def _parse_overrides(words: Sequence[str], program: Program, findings: ScriptFacts) -> dict[str, tuple[str, Value]]:
    """Return each key's prefix and value. As in Hydra, the last one counts."""
    given: dict[str, tuple[str, Value]] = {}
    for word in filter(gaps.as_bash_sees, words):
        name, equals, text = word.partition("=")
        key, place = name.lstrip("+~"), findings.place_of(name, program.place)
        if not OVERRIDE.match(word):
            why = "it is no KEY=VALUE" if gaps.known(word) else gaps.why_unknown(word)
            findings.give_up(program.place, f"the trainer's argument `{gaps.as_written(word)}`: {why}")
            continue
        findings.watch(key, text)
        value = parse_value(text, place) if equals else Value("null", place)
        if value is None and gaps.known(text):
            why = findings.without_secrets(f"`{word}`: that cannot be read as one value of Hydra's")
            findings.notes.append(place.problem(why, "For several, see `submit --sweep`.", UNRESOLVED))
            value = placeholder(place, why)
        prefix = name.removesuffix(key)
        earlier = given[key][0] if key in given else ""
        given[key] = "++" if earlier and "~" not in prefix else prefix, value or Value(text, place)
    return given


def _rebased(key: str, value: Value, program: Program) -> Value:
    """Return the value with its paths made absolute, for a job file outside the script's folder."""
    if isinstance(value.content, list):
        return replace(value, content=[_rebased(key, item, program) for item in value.content])
    path = value.content
    if not isinstance(path, str) or value.null or is_placeholder(value) or not path or not _NAMES_A_PATH.search(key):
        return value
    # A model's path may be a Hub id.
    may_be_an_id = re.search(r"model|tokenizer", key) and not path.startswith(".")
    is_file = not may_be_an_id or os.path.exists(program.folder / gaps.filled(path, ""))
    return plain_text(program.whole(path), value.place) if is_file else value
