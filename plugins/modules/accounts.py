from __future__ import annotations

import grp
import pwd
from collections.abc import Iterator
from functools import partial

from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.rdma_launch.host.system import Change, run

DOCUMENTATION = """
module: accounts
short_description: Create accounts with the same ids on every host
description: Internal to the roles. It never renumbers or removes one; the survey has refused any conflict.
author: rdma-launch
"""
_ACCOUNT = {"name": {"required": True}, "uid": {"type": "int", "required": True}, "gid": {"type": "int"}, "home": {}}
OPTIONS = {
    "users": {"type": "list", "elements": "dict", "options": _ACCOUNT, "default": []},
    "services": {"type": "list", "elements": "dict", "options": _ACCOUNT, "default": []},
}


def _changes(account: Params, options: list[str]) -> Iterator[Change]:
    name, uid, gid = account["name"], account["uid"], account["gid"] or account["uid"]
    try:
        pwd.getpwnam(name)
        return
    except KeyError:
        pass
    try:
        grp.getgrgid(gid)
    except KeyError:
        yield Change(f"group {name}", "", str(gid), partial(run, "groupadd", f"--gid={gid}", "--", name))
    home = [f"--home-dir={account['home']}"] if account["home"] else []
    add = ["useradd", f"--uid={uid}", f"--gid={gid}", *home, *options, "--", name]
    yield Change(f"user {name}", "", str(uid), partial(run, *add))


def work(params: Params, outcome: Outcome) -> None:
    for account in params["services"]:
        outcome.apply(_changes(account, ["--system", "--no-create-home", "--shell=/usr/sbin/nologin"]))
    for account in params["users"]:
        outcome.apply(_changes(account, ["--create-home", "--shell=/bin/bash"]))


if __name__ == "__main__":
    run_module(OPTIONS, work)
