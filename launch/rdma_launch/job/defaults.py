"""A user's own defaults, which lie between the site file and the job."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from rdma_launch.errors import suggest
from rdma_launch.job.source import read_file
from rdma_launch.site_file import SITE_KEYS
from rdma_launch.util.values import Value

_JOB_KEYS = ("account", "partition", "qos", "gpu_type", "python", "interface", "sbatch", "env")
_FOLDER_KEYS = ("run_root", "cache")
KEYS = (*_JOB_KEYS, "hcas", *_FOLDER_KEYS)


@dataclass(frozen=True)
class Defaults:
    """Holds the user's defaults.yaml: keys for every job, a choice of cards, and the kit's folders."""

    job_keys: dict[str, Value] = field(default_factory=dict)
    hcas: tuple[str, ...] = ()
    run_root: Path = Path("runs")
    cache: Path = field(default_factory=lambda: _base_folder("XDG_CACHE_HOME", "~/.cache"))

    def fill_in(self, job: dict[str, Value]) -> None:
        """Add the defaults to a job. A key that it has, even as null, stays; mappings are merged name by name."""
        for key, default in self.job_keys.items():
            own = job.get(key)
            if own is None and not (key == "python" and "container" in job):
                job[key] = default
            elif own and isinstance(own.content, dict):
                job[key] = Value({**default.as_mapping, **own.content}, own.place)


def defaults_file() -> Path:
    """Return the file's path by the XDG rules, whether or not it exists."""
    return _base_folder("XDG_CONFIG_HOME", "~/.config") / "defaults.yaml"


def read_defaults() -> Defaults:
    """Read and check the user's defaults. Without a file, return the built-in ones."""
    if not os.path.exists(defaults_file()):
        return Defaults()
    source = read_file(defaults_file(), "your defaults", "Mend the file, or remove it.")
    if source.null:
        return Defaults()
    if not isinstance(source.content, dict):
        raise source.place.error("defaults are a mapping of keys to values", "Write, for instance, `account: mine`.")
    for key, value in source.content.items():
        if key not in KEYS:
            raise value.place.error(f"unknown key `{key}`", suggest(key, KEYS))
    given = {key: value for key, value in source.content.items() if not value.null}
    if "python" in given and "/" in str(given["python"].content):
        _path("python", given["python"])
    return Defaults(
        job_keys={key: given[key] for key in _JOB_KEYS if key in given},
        hcas=_hcas(given["hcas"]) if "hcas" in given else (),
        **{key: _path(key, given[key]) for key in _FOLDER_KEYS if key in given},
    )


def _base_folder(variable: str, fallback: str) -> Path:
    # By the XDG rules, a relative path there is to be ignored.
    named = os.environ.get(variable, "")
    return Path(named if os.path.isabs(named) else os.path.expanduser(fallback)) / "rdma-launch"


def _path(key: str, value: Value) -> Path:
    text = value.content if isinstance(value.content, str) else ""
    path = os.path.expanduser(text if key == "python" else os.path.expandvars(text))
    if not os.path.isabs(path) or "$" in path:
        fix = "Start it with `/` or `~`" + ("." if key == "python" else ", or with a variable that is set.")
        raise value.place.error(f"`{key}` must be an absolute path, since it serves jobs in any folder", fix)
    return Path(path)


def _hcas(value: Value) -> tuple[str, ...]:
    listed = [item.content for item in value.content] if isinstance(value.content, list) else value.content
    try:
        return tuple(SITE_KEYS["hcas"](listed))
    except ValueError as error:
        raise value.place.error("`hcas` has a value that cannot be used", str(error)) from None
