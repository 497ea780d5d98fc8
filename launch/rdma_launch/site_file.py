"""The site file: the operator's one statement of the fabric, and defaults for jobs."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from .errors import InputError, suggest
from .util.files import left_behind, read_text

SITE_PATH = "etc/rdma-launch/site.yaml"
SITE_VARIABLE = "RDMA_LAUNCH_SITE"
FORMAT = 1
LARGEST_FILE_KIB = 64
FABRICS = ("infiniband", "roce", "efa")
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Site:
    """Holds a site file's settings. Without a file, each has its default."""

    fabric: str | None = None
    hcas: list[str] = field(default_factory=list)
    dscp: int | None = None
    min_rate_gbps: float | None = None
    interface: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    python: str | None = None
    cpus_per_gpu: int | None = None
    memory_per_gpu_mib: int | None = None
    # A newer operator's kit may add keys, so these are reported and not refused.
    unknown_keys: list[str] = field(default_factory=list)
    rdma: str = "on"
    min_bandwidth_gbps: float | None = None


def named_site_file(given: Path | None = None) -> Path | None:
    """Return the file that the user chose in place of the node's own, if any."""
    named = given or os.environ.get(SITE_VARIABLE)
    return Path(named) if named else None


def site_file_in_use(given: Path | None = None, root: Path = Path("/")) -> Path | None:
    """Return the file that the user chose, or else the node's own if it has one."""
    return named_site_file(given) or (root / SITE_PATH if os.path.exists(root / SITE_PATH) else None)


def find_site(given: Path | None = None, root: Path = Path("/")) -> Site:
    """Read the site file that is in use, or return the defaults where there is none."""
    file = site_file_in_use(given, root)
    return load_site(file) if file else Site()


def load_site(path: Path) -> Site:
    """Read one site file. Raise InputError if it is missing or cannot be used."""
    return parse_site(read_text(path, "the site file", "Give a readable file.", LARGEST_FILE_KIB), str(path))


def parse_site(text: str, file: str) -> Site:
    """Return the site that a text in JSON or YAML describes. `file` names it in an error."""
    if not text.strip():
        # As a full disk leaves it. Taken for no policy, it would put the jobs' traffic in the wrong class.
        raise InputError.of("the site file is empty", "Run site.yml again. For no settings, write {}.", file)
    try:
        document = _decode(text, file)
    except _Duplicate as error:
        raise InputError.of(f"duplicate key `{error}`", "Keep one.", file, line_of(str(error), text)) from None
    if not isinstance(document, dict):
        raise InputError.of("the site file is not a mapping", 'Write, for instance, {"fabric": "roce"}.', file)
    values: dict[str, Any] = {}
    for key, convert in SITE_KEYS.items():
        if document.get(key) in (None, "", "null", "~"):
            continue
        try:
            values[key] = convert(document[key])
        except ValueError as error:
            message = f"`{key}` has a value that cannot be used"
            raise InputError.of(message, str(error), file, line_of(key, text)) from None
    values.pop("format", None)
    return Site(**values, unknown_keys=sorted(set(document) - set(SITE_KEYS)))


def line_of(key: str, text: str) -> int | None:
    """Return the first line on which a site file's text has this key."""
    found = re.search(rf"""(?<!\w){re.escape(key)}["']?\s*:""", text)
    return text.count("\n", 0, found.start()) + 1 if found else None


class _Duplicate(Exception):
    pass


def _each_once(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise _Duplicate(key)
        mapping[key] = value
    return mapping


def _decode(text: str, file: str) -> object:
    too_deep = InputError.of("the site file is nested too deeply", "Keep to its documented keys.", file)
    try:
        return json.loads(text, parse_int=str, parse_float=str, object_pairs_hook=_each_once)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        not_json = InputError.of(f"not valid JSON: {error.msg}", "Write YAML's JSON subset.", file, error.lineno)
    try:
        import yaml  # A file typed in block style is welcome wherever PyYAML happens to be.
    except ImportError:
        raise not_json from None

    class Loader(yaml.BaseLoader):
        def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
            _each_once([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
            return super().construct_mapping(node, deep)

    try:
        return yaml.load(text, Loader) or {}
    except RecursionError:
        raise too_deep from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = getattr(error, "problem", None) or "unreadable text"
        line = mark.line + 1 if mark else None
        fix = left_behind(text, line) or "Mend the syntax."
        raise InputError.of(f"neither JSON nor YAML: {problem}", fix, file, line) from None


def _text(value: object) -> str:
    if not isinstance(value, str) or re.search("[\0\ud800-\udfff]", value):
        raise ValueError("Write text, with no NUL and no half of a surrogate pair.")
    return value


def _word(value: object) -> str:
    """Return a text in lower case. It never calls str(value): through aliases, a list may hold billions of items."""
    return value.strip().lower() if isinstance(value, str) else ""


def _number(value: object) -> float:
    """Return the number that a text spells, or else NaN, which lies in no range."""
    return float(word) if re.fullmatch(r"[0-9]+(\.[0-9]+)?(e[+-]?[0-9]+)?", word := _word(value)) else math.nan


def _whole(low: int, high: int) -> Callable[[object], int]:
    def convert(value: object) -> int:
        if not (low <= (number := _number(value)) <= high and number.is_integer()):
            raise ValueError(f"Write a whole number from {low} to {high}.")
        return int(number)

    return convert


def _format(value: object) -> int:
    if _number(value) != FORMAT:
        raise ValueError(f"This release reads format {FORMAT}. Upgrade rdma-launch.")
    return FORMAT


def _rate(value: object) -> float:
    if not _number(value) < 1e6:
        raise ValueError("Write a number of Gb/s, such as 400.")
    return _number(value)


def _fabric(value: object) -> str:
    name = _word(value)
    if name not in FABRICS:
        raise ValueError(suggest(name, FABRICS))
    return name


def _switch(value: object) -> str:
    word = {True: "on", False: "off"}[value] if isinstance(value, bool) else _word(value)
    if word not in ("on", "off"):
        raise ValueError('Write "on" or "off".')
    return word


def _hcas(value: object) -> list[str]:
    names = [name.strip() for name in value.split(",")] if isinstance(value, str) else value
    pattern = r"[\w.-]+(:[0-9]+)?"
    if not isinstance(names, list) or not all(isinstance(n, str) and re.fullmatch(pattern, n) for n in names):
        raise ValueError('List devices, each with an optional port: ["mlx5_0", "mlx5_1:1"].')
    return names


def _env(value: object) -> dict[str, str]:
    if not isinstance(value, dict) or not all(VARIABLE_NAME.fullmatch(name) for name in value):
        raise ValueError('Map variable names to text: {"NCCL_CROSS_NIC": "0"}.')
    return {name: _text(text) for name, text in value.items()}


SITE_KEYS: dict[str, Callable[[object], Any]] = {
    "format": _format,
    "fabric": _fabric,
    "rdma": _switch,
    "hcas": _hcas,
    "dscp": _whole(0, 63),
    "min_rate_gbps": _rate,
    "min_bandwidth_gbps": _rate,
    "interface": _text,
    "env": _env,
    "python": _text,
    "cpus_per_gpu": _whole(1, 4096),
    "memory_per_gpu_mib": _whole(1, 10**8),
}
