"""Fills a template. Whatever comes from a run is escaped, and its secrets are blanked."""

from __future__ import annotations

import re
from typing import Any

import jinja2
from markupsafe import Markup

from rdma_launch import __version__
from rdma_launch.report import words
from rdma_launch.run.record import now
from rdma_launch.util.secrets import Redactor

_TERMINAL_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def render(template: str, redactor: Redactor, **context: Any) -> bytes:
    def cleaned(value: Any) -> Any:
        if not isinstance(value, str) or isinstance(value, Markup):
            return value
        return redactor.text(_TERMINAL_CODE.sub("", value))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("rdma_launch.report"),
        autoescape=True,
        finalize=cleaned,
    )
    environment.filters.update(
        {
            it.__name__: it
            for it in (words.duration, words.host_list, words.moment, words.number, words.rate, words.size)
        }
    )
    environment.filters.update(some=words.count, sentence=words.sentence)
    environment.globals.update(version=__version__, made_at=now(), MISSING=words.MISSING, **context)
    page = environment.get_template(template).render().lstrip()
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", page).encode()
