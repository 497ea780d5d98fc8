"""The job as its plan and script are made from it: without secrets, each of which gets a way to where it is needed."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import BaseModel

from rdma_launch.job.load import LoadedJob
from rdma_launch.job.secrets import NOT_STORED, as_stored, holders_of_secrets, secrets_of, site_env_withheld
from rdma_launch.plan import PPO_MODULE
from rdma_launch.site_file import Site
from rdma_launch.util.secrets import CARRIER_PREFIX, LOGINS, MARK, mark, restored
from rdma_launch.util.values import Place
from rdma_launch.verl.overrides import Overrides

_RAY_INIT = re.compile(r"(?:ray_kwargs\.)?ray_init\.(?:runtime_env\.env_vars\.([A-Za-z_]\w*)$)?", re.ASCII)


class WithoutSecrets(NamedTuple):
    """Holds a job and a site that are safe to write down, and the secrets that were taken out of them."""

    loaded: LoadedJob
    site: Site
    # The variables that carry the secrets, for the environment of whatever starts the script.
    carriers: dict[str, str]


def withhold(loaded: LoadedJob, site: Site) -> WithoutSecrets:
    """Return the job and the site with a mark in place of each secret, which the supervisor puts back."""
    of_the_site = site_env_withheld(site.env, loaded.source, Place("the site file"))
    secrets = {**secrets_of(of_the_site), **secrets_of(loaded.source)}
    carriers = {CARRIER_PREFIX + name: secret for name, secret in secrets.items()}
    site = replace(site, env={name: str(it.content) for name, it in as_stored(of_the_site).as_mapping.items()})
    sections = {}
    for section in type(loaded.job).model_fields.keys() & loaded.job.model_fields_set - {"verl"}:
        if stored := {str(it.content): its.text for it, its in holders_of_secrets(loaded.source.find(section))}:
            sections[section] = _replaced(getattr(loaded.job, section), stored)
    job = loaded.job.model_copy(update=sections)
    env = {name: text for name, text in job.env.items() if not (name in LOGINS and text == NOT_STORED)}
    verl = _off_the_command_line(loaded, env)
    # `setup` may need these, to download a model.
    carriers.update({name: restored(text, carriers) for name, text in {**site.env, **env}.items() if name in LOGINS})
    sbatch = dict(job.sbatch)
    if "export" in sbatch:
        sbatch["export"] = ",".join(_by_name(entry, carriers) for entry in sbatch["export"].split(","))
    job = job.model_copy(update={"env": env, "sbatch": sbatch})
    return WithoutSecrets(replace(loaded, job=job, verl=verl), site, carriers)


def _replaced(value: Any, stored: dict[str, str]) -> Any:
    if isinstance(value, BaseModel):
        return value.model_copy(update=_replaced(dict(value), stored))
    if isinstance(value, dict):
        return {key: _replaced(item, stored) for key, item in value.items()}
    if isinstance(value, list):
        return [_replaced(item, stored) for item in value]
    return stored.get(value, value) if isinstance(value, str) else value


def _off_the_command_line(loaded: LoadedJob, env: dict[str, str]) -> Overrides:
    """Return VERL's keys, with each secret moved to `env` where the program is sure to find it there.

    On the command line other users would see it, and Hydra would copy it into the run folder.
    """
    program, verl = loaded.verl_job.program, {}
    for key, override in loaded.verl.items():
        secrets, for_ray = secrets_of(override.value), _RAY_INIT.match(key)
        stored = as_stored(override.value)
        is_new = override.prefix == "+" or (program.is_stock and override.prefix == "++")
        if secrets and for_ray and for_ray[1] and is_new and isinstance(stored.content, str):
            # Ray's workers inherit the job's variables.
            if env.setdefault(for_ray[1], stored.content) == stored.content:
                continue
        elif secrets and not for_ray and program.module == PPO_MODULE:
            # This trainer resolves all of its config but Ray's part. Another might hand the reference on as it is.
            stored = as_stored(override.value, lambda name: f"${{oc.env:{CARRIER_PREFIX}{name}}}")
            env.update({CARRIER_PREFIX + name: mark(name) for name in secrets})
        verl[key] = replace(override, value=stored)
    return verl


def _by_name(entry: str, carriers: dict[str, str]) -> str:
    """Return an entry of `--export` without its secret, since others can read sbatch's options.

    Given only a name, Slurm takes the value from our environment.
    """
    name, _, text = entry.partition("=")
    if not MARK.search(text):
        return entry
    carriers[name] = restored(text, carriers)
    return name
