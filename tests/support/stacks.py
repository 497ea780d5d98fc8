"""Environments with other versions than the tests' own. Each is built once, in build/stacks."""

import re

from bootstrap.layer import make_layer
from support.places import ROOT


def python_with(*pins, no_deps=False):
    """A Python that has these packages in place of the tests' own."""
    name = re.sub(r"[^\w.]+", "-", " ".join(pins))
    return str(make_layer(ROOT / "build/stacks" / name, ["--no-deps", *pins] if no_deps else pins))
