"""Options and output that several commands share."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import click

from rdma_launch.util import strict_json

PATH = click.Path(path_type=Path, readable=False)

as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
site = click.option("--site", "site_file", type=PATH, help="A site file, in place of /etc/rdma-launch/site.yaml.")


class Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if math.isnan(number):  # It lies outside no range.
            self.fail("give a number.", param, ctx)
        return number


def print_json(value: Any) -> None:
    click.echo(strict_json.dumps(value, indent=2))
