"""The roles' variables for one host: read from the argument specs, with defaults, types and misspellings."""

from __future__ import annotations

import copy
import difflib
import functools
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from ansible.module_utils.common.arg_spec import ArgumentSpecValidator

from ..module_utils.rdma_launch.findings import Finding

COLLECTION = Path(__file__).resolve().parents[2]
Settings = dict[str, Any]
_NEAR_ENOUGH = 0.88
_TYPES = {"int": "a whole number", "float": "a number", "bool": "true or false"}
# Unset, each follows another.
_LEADERS = {
    "hosts_file_enabled": "slurm_enabled",
    "time_sync_enabled": "slurm_enabled",
    "node_exporter_enabled": "monitoring_enabled",
    "prometheus_enabled": "monitoring_enabled",
    "grafana_enabled": "prometheus_enabled",
}


@functools.cache
def role_specs() -> dict[str, dict[str, Any]]:
    """Read each role's spec.

    None is named `main`: Ansible would then check it by itself, one role and one host at a time, at great length.
    """
    files = sorted(COLLECTION.glob("roles/*/meta/argument_specs.yml"))
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    return {
        file.parents[1].name: yaml.load(file.read_text("utf-8"), loader)["argument_specs"]["inventory"]
        for file in files
    }


def options() -> dict[str, dict[str, Any]]:
    return {name: option for role in role_specs().values() for name, option in role["options"].items()}


def read_settings(given: Mapping[str, Any]) -> tuple[Settings, dict[str, Finding]]:
    """Return the settings, and the problem of each variable that cannot be read. That one gets its default."""
    settings, problems = {}, {}
    for name, option in options().items():
        value = _rate(given[name]) if name.endswith("_gbps") and name in given else given.get(name)
        result = _validated(name, value)
        if result.error_messages:
            problems[name] = Finding(_complaint(name, value, result.error_messages[0]), option["description"])
            result, value = _validated(name, None), None
        settings[name] = result.validated_parameters.get(name)
        if name.endswith("_version") and value is not None:
            if isinstance(value, float):
                problems[name] = Finding(f"`{name}` was read as the number {value}", "Put it in quotes.")
            settings[name] = str(value)
    for name, leader in _LEADERS.items():
        settings[name] = settings[leader] if settings[name] is None else settings[name]
    return settings, problems


def _validated(name: str, value: Any) -> Any:
    # The validator fills in a default's inner options in place.
    validator = ArgumentSpecValidator({name: copy.deepcopy(options()[name])})
    return validator.validate({} if value is None else {name: value})


def _rate(value: Any) -> Any:
    """Take 400G, 400 Gb/s and 400Gbps for 400. GB/s would be eight times as much, so that is left to be refused."""
    found = re.fullmatch(r"\s*([0-9.]+)\s*(?:[Gg]|[Gg]b(?:ps|/s|E|it|it/s)?|GE)\s*", str(value))
    return found[1] if found else value


def _complaint(name: str, value: Any, message: str) -> str:
    option = options()[name]
    if option.get("no_log"):
        return f"`{name}` cannot be used: its value is of the wrong type"
    if option["type"] in _TYPES and "choices" not in option:
        return f"`{name}` cannot be used: {value!r} is not {_TYPES[option['type']]}"
    return f"`{name}` cannot be used: {message}"


def misspellings(names: Iterable[str]) -> Iterator[Finding]:
    """An inventory has variables of its own, so only a near miss counts."""
    known = options()
    for name in sorted(set(names) - set(known)):
        # In a short name, two letters that have changed places weigh too much for the ratio.
        swapped = [name[:at] + name[at + 1] + name[at] + name[at + 2 :] for at in range(len(name) - 1)]
        for near in [it for it in swapped if it in known][:1] or difflib.get_close_matches(
            name, known, 1, _NEAR_ENOUGH
        ):
            if not name.startswith("_"):
                yield Finding(f"no role reads `{name}`", f"Did you mean `{near}`? If not, rename it.")


def without_secrets(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if not options()[name].get("no_log")}
