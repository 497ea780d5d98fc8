"""How a secret that a job file gives reaches the job without being stored.

The run folder has a mark in its place, which names a variable. The value travels in the job's environment, under that
name with a prefix of ours, and is put back in the plan that the agents get.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from rdma_launch.errors import LaunchError

CARRIER_PREFIX = "RDMA_LAUNCH_WITHHELD_"
MARK = re.compile(r"<not stored: ([A-Za-z_][A-Za-z0-9_]*)>")
# W&B and the Hub also find these in the home folder, so a job may well do without them.
LOGINS = ("WANDB_API_KEY", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")


def mark(name: str) -> str:
    return f"<not stored: {name}>"


def look_up(name: str, environ: Mapping[str, str]) -> str | None:
    """Return the secret that `submit` sent along, or else the one that the user has exported."""
    return environ.get(CARRIER_PREFIX + name, environ.get(name))


def restored(text: str, environ: Mapping[str, str], in_hydras_quotes: bool = False) -> str:
    """Return the text with each secret in the place of its mark."""

    def secret(found: re.Match[str]) -> str:
        value = look_up(found[1], environ)
        if value is None:
            message = f"the secret {found[1]} is not stored with the job, and its environment lacks it"
            raise LaunchError.of(message, f"Export {found[1]}, and start the job again.")
        if not in_hydras_quotes:
            return value
        # There a backslash is plain text, except before a quote.
        ends = r"'|\Z" if text.startswith("'", found.end()) else "'"
        return re.sub(rf"(?<!\\)(\\*)({ends})", lambda it: it[1] * 2 + ("\\'" if it[2] else ""), value)

    return MARK.sub(secret, text)


def restored_by_bash(quoted: str) -> str:
    """Return a word in single quotes with each mark made the variable that it names."""
    return MARK.sub(lambda found: f"'\"${{{CARRIER_PREFIX}{found[1]}-${{{found[1]}?}}}}\"'", quoted)
