"""`probe`: this node's fabric, and the environment that a job would get on it."""

import os
import re
import sys
from dataclasses import asdict, replace
from pathlib import Path

import click

from rdma_launch.cli import options
from rdma_launch.cli.output import print_json, write_output
from rdma_launch.errors import InputError
from rdma_launch.util import strict_json
from rdma_launch.util.files import read_object


@click.command()
@click.option(
    "--root",
    type=click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path),
    default="/",
    help="A folder that stands for /, holding sys/, proc/ and dev/.",
)
@options.site
@click.option("--nccl-version", metavar="X.Y", help="The job's NCCL, where it is not the one found here.")
@click.option("--save", type=options.PATH, help="Also write the JSON, with every fact, to this file.")
@click.option("--strict", is_flag=True, help="Exit 1 on an error finding.")
@options.as_json
def probe(
    root: Path, site_file: Path | None, nccl_version: str | None, save: Path | None, strict: bool, as_json: bool
) -> None:
    """Show this node's fabric, its faults, and the NCCL environment with the reason for each value."""
    from rdma_launch.agent.sync_settings import sync_settings
    from rdma_launch.fabric.assess import assess, switched_to_tcp
    from rdma_launch.fabric.node import read_node
    from rdma_launch.job.defaults import read_defaults
    from rdma_launch.nccl import read_wishes
    from rdma_launch.preflight.libraries import with_libmlx5s_answer
    from rdma_launch.preflight.routes import ports_for_nccl
    from rdma_launch.site_file import find_site
    from rdma_launch.util.secrets import HIDDEN, Redactor, is_secret, secrets_among

    site = find_site(site_file, root)
    if root == Path("/") and (hcas := read_defaults().hcas):
        site = replace(site, hcas=list(hcas))
    facts = read_node(root, os.environ)
    if nccl_version is not None:
        if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,3}){1,2}", nccl_version):
            raise InputError.of(f"{nccl_version!r} is no NCCL version", "Write, for instance, 2.18.5.")
        facts = replace(facts, nccl_version=tuple(map(int, nccl_version.split("."))))
    if root == Path("/") and facts.gpus:
        facts = with_libmlx5s_answer(facts, {**os.environ, **site.env}, Path(__file__).parents[2])
    wishes = read_wishes(os.environ, site.env, root=root)
    found = assess(facts, site, wishes)
    env = {**wishes.inherited, **site.env, **found.env}
    if "NCCL_IB_HCA" in found.env and not switched_to_tcp(env):
        found.settings.update(sync_settings(facts, ports_for_nccl(facts.ports, env), env, (), None))
    redactor = Redactor(secrets_among(env.items()))
    for name, setting in found.settings.items():
        value = HIDDEN if is_secret(name, setting.value) else redactor.text(setting.value)
        found.settings[name] = replace(setting, value=value)
    report = {**found.to_json(), "facts": asdict(facts)}
    if save:
        text = strict_json.dumps(report, indent=2) + "\n"
        write_output(save, text.encode(), _is_a_probe, "a saved probe", "--save")
    if as_json:
        print_json(report)
    else:
        from rdma_launch.cli.views import nodes, terminal

        terminal.print_lines(nodes.probe_lines(facts, found))
    sys.exit(int(strict and any(finding.severity == "error" for finding in found.findings)))


def _is_a_probe(path: Path) -> bool:
    return {"env", "findings", "facts"} <= read_object(path).keys()
