"""Whole files, folders, links, and our own block in a file that is someone else's."""

from __future__ import annotations

import base64
import contextlib
import grp
import os
import pwd
import re
import stat
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from .outcome import Params
from .rdma_launch.errors import LaunchError
from .rdma_launch.host.system import Change, has, make_folder, replace_file, run

BEGIN, END = "# BEGIN rdma-launch: edits here are undone", "# END rdma-launch"
DISABLED = "# rdma-launch disabled: "
_BLOCK = re.compile(rf"^{BEGIN}\n.*?^{END}$\n?", re.MULTILINE | re.DOTALL)

FILE_OPTIONS = {
    "path": {"type": "path", "required": True},
    "state": {"choices": ["file", "directory", "absent"], "default": "file"},
    "content": {},
    # Empty text removes the block.
    "block": {},
    "disable_lines": {},
    "secret_base64": {"no_log": True},
    "random_bytes": {"type": "int"},
    "random_as_hex": {"type": "bool", "default": False},
    "mode": {},
    # For a folder whose mode, once it exists, is the site's affair.
    "new_mode": {},
    "owner": {},
    "group": {},
    "when": {"type": "bool", "default": True},
}


def whole_file(path: str | Path, content: str | None, mode: str | None = None) -> Iterator[Change]:
    """Give a file of ours this content, or take it away if there is none."""
    given = {"path": path, "state": "absent" if content is None else "file", "content": content, "mode": mode}
    return file_changes({**dict.fromkeys(FILE_OPTIONS), **given, "when": True})


def with_block(text: str, block: str, disable_lines: str | None = None) -> str:
    ours = f"{BEGIN}\n{block.strip()}\n{END}\n" if block.strip() else ""
    before, *after = _BLOCK.split(text)
    theirs = [before if before.endswith("\n") or not before or not ours else before + "\n", "".join(after)]
    if disable_lines:
        theirs = [re.sub(f"(?m)^(?={disable_lines})", DISABLED, part) for part in theirs]
    return ours.join(theirs)


def file_changes(spec: Params) -> Iterator[Change]:
    path = Path(spec["path"])
    if not spec["when"]:
        return
    if spec["state"] == "absent":
        if os.path.lexists(path):
            yield Change(str(path), "there", "", path.unlink)
    elif spec["state"] == "directory" and not path.is_dir():
        yield Change(f"{path}/", "", "a folder", partial(_make_directory, path, spec))
    elif spec["state"] == "file" and (change := _content_change(Path(os.path.realpath(path)), spec)):
        yield change
    elif path.exists():
        found, wanted = _permissions(path, {}), _permissions(path, spec)
        if found != wanted:
            yield Change(
                f"{path} mode and owner", " ".join(found), " ".join(wanted), partial(_set_permissions, path, spec)
            )


def _content_change(path: Path, spec: Params) -> Change | None:
    found = path.read_bytes() if path.exists() else None
    text = (found or b"").decode(errors="surrogateescape")
    if spec["secret_base64"] is not None or spec["random_bytes"]:
        fresh = os.urandom(spec["random_bytes"] or 1)
        fresh = fresh.hex().encode() if spec.get("random_as_hex") else fresh
        secret = base64.b64decode(spec["secret_base64"] or "") or found or fresh
        before = "" if found is None else "another secret"
        return None if secret == found else Change(str(path), before, "a secret", partial(_write, path, secret, spec))
    wanted = spec["content"] if spec["block"] is None else with_block(text, spec["block"], spec["disable_lines"])
    if wanted == text and (found is not None or spec["block"] is not None):
        return None
    data = wanted.encode(errors="surrogateescape")
    before, after = (it.decode(errors="replace") for it in (found or b"", data))
    return Change(str(path), before, after, partial(_write, path, data, spec))


def _permissions(path: Path, spec: Params) -> tuple[str, str, str]:
    """What the spec leaves open stays as it is."""
    mode, owner, group = "0755" if spec.get("state") == "directory" else "0644", "root", "root"
    if path.exists():
        found = path.stat()
        mode, owner, group = f"{stat.S_IMODE(found.st_mode):04o}", str(found.st_uid), str(found.st_gid)
        with contextlib.suppress(KeyError):
            owner = pwd.getpwuid(found.st_uid).pw_name
        with contextlib.suppress(KeyError):
            group = grp.getgrgid(found.st_gid).gr_name
    return spec.get("mode") or mode, spec.get("owner") or owner, spec.get("group") or spec.get("owner") or group


def _ids(owner: str, group: str) -> tuple[int, int]:
    try:
        uid = int(owner) if owner.isdigit() else pwd.getpwnam(owner).pw_uid
        return uid, int(group) if group.isdigit() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise LaunchError.of(f"there is no account {owner}:{group}") from None


def _write(path: Path, data: bytes, spec: Params) -> None:
    mode, owner, group = _permissions(path, spec)
    replace_file(path, data, int(mode, 8), _ids(owner, group))
    if os.path.exists("/sys/fs/selinux/enforce") and has("restorecon"):
        run("restorecon", str(path))


def _make_directory(path: Path, spec: Params) -> None:
    make_folder(path)
    _set_permissions(path, {**spec, "mode": spec["new_mode"] or spec["mode"]})


def _set_permissions(path: Path, spec: Params) -> None:
    mode, owner, group = _permissions(path, spec)
    os.chown(path, *_ids(owner, group))
    path.chmod(int(mode, 8))
