"""The roles' variables for one host: read from the argument specs, with defaults, types and misspellings."""

from __future__ import annotations

import copy
import difflib
import functools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from ansible.module_utils.common.arg_spec import ArgumentSpecValidator

from ..module_utils.rdma_launch.errors import Problem

COLLECTION = Path(__file__).resolve().parents[2]
Settings = dict[str, Any]
_NEAR_ENOUGH = 0.88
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


def read_settings(given: Mapping[str, Any]) -> tuple[Settings, list[Problem]]:
    settings, problems = {}, []
    for name, option in options().items():
        value = {name: given[name]} if given.get(name) is not None else {}
        # The validator fills in a default's inner options in place.
        result = ArgumentSpecValidator({name: copy.deepcopy(option)}).validate(value)
        settings[name] = result.validated_parameters.get(name)
        if name.endswith("_version") and value:
            if isinstance(given[name], float):
                problems.append(Problem(f"`{name}` was read as the number {given[name]}", "Put it in quotes."))
            settings[name] = str(given[name])
        for message in result.error_messages[:1]:
            shown = "its value is of the wrong type" if option.get("no_log") else message
            problems.append(Problem(f"`{name}` cannot be used: {shown}", option["description"]))
    for name, leader in _LEADERS.items():
        settings[name] = settings[leader] if settings[name] is None else settings[name]
    return settings, problems


def misspellings(names: Iterable[str]) -> Iterator[Problem]:
    """An inventory has variables of its own, so only a near miss counts."""
    known = options()
    for name in sorted(set(names) - set(known)):
        for near in difflib.get_close_matches(name, known, 1, _NEAR_ENOUGH):
            if not name.startswith("_"):
                yield Problem(f"no role reads `{name}`", f"Did you mean `{near}`? If not, rename it.")


def without_secrets(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if not options()[name].get("no_log")}
