"""Environments with other versions than the tests' own. Each is built once, in build/stacks."""

import re

from bootstrap.layer import make_layer
from support.places import ROOT, unavailable

VLLM_ENVIRONMENT = ROOT / ".venv-vllm"


def python_with(*pins, no_deps=False):
    """A Python that has these packages in place of the tests' own."""
    return str(make_layer(_folder_for(*pins), _arguments(pins, no_deps)))


def vllm_python(*pins, no_deps=False):
    """The Python of `make setup-vllm`, or one that has these packages too."""
    if not (VLLM_ENVIRONMENT / ".vllm").exists():
        unavailable("vLLM is not installed: run `make setup-vllm`")
    if not pins:
        return str(VLLM_ENVIRONMENT / "bin/python")
    return str(make_layer(_folder_for("vllm", *pins), _arguments(pins, no_deps), VLLM_ENVIRONMENT))


def _folder_for(*pins):
    return ROOT / "build/stacks" / re.sub(r"[^\w.]+", "-", " ".join(pins))


def _arguments(pins, no_deps):
    return ["--no-deps", *pins] if no_deps else pins
