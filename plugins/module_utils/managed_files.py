"""Writes whole files, folders and blocks, and takes them away again. Each step is entered in the ledger first."""

from __future__ import annotations

import base64
import contextlib
import grp
import os
import pwd
import stat
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

from .blocks import block_of, with_block, without_block
from .ledger import CONSENT, Ledger, OwnedFile, back_up, checksum, copy_file, copy_of, edited, our_part
from .outcome import Params
from .ownership import conflict_at
from .rdma_launch.errors import LaunchError
from .rdma_launch.host.system import Change, has, make_folder, replace_file, run

FILE_OPTIONS = {
    "path": {"type": "path", "required": True},
    # `absent` removes only a file of ours, and puts back the one that it replaced.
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


def file_changes(spec: Params) -> Iterator[Change]:
    path = str(spec["path"])
    if not spec["when"] or path in CONSENT.keep:
        return
    if spec["state"] == "absent" or (spec["block"] is not None and not spec["block"].strip()):
        yield from removal(path)
    elif spec["state"] == "directory" and not os.path.isdir(path):
        yield Change(f"{path}/", "", "a folder", partial(_make_directory, Path(path), spec))
    elif spec["state"] == "file" and (change := _content_change(path, spec)):
        yield change
    elif spec["state"] == "directory" or path in Ledger.load().files:
        found, wanted = _permissions(Path(path), {}), _permissions(Path(path), spec)
        if found != wanted:
            apply = partial(_set_permissions, Path(path), spec)
            yield Change(f"{path} mode and owner", " ".join(found), " ".join(wanted), apply)


def removal(path: str) -> Iterator[Change]:
    if (entry := Ledger.load().files.get(path)) and path not in CONSENT.keep:
        yield Change(path, "the kit's", "as it was" if entry.original or entry.block else "", partial(_remove, path))


@contextlib.contextmanager
def claiming(specs: Iterable[Params]) -> Iterator[None]:
    """While we install packages, make ours those of these files that the packages bring, such as munge's key."""
    paths = [it["path"] for it in specs if it["when"] and it["state"] == "file" and it["block"] is None]
    with edited() as ledger:
        missing = [path for path in paths if not os.path.lexists(path) and path not in CONSENT.keep]
        ledger.files.update({path: OwnedFile() for path in missing if path not in ledger.files})
    try:
        yield
    finally:
        with edited() as ledger:
            for path in missing:
                if (found := our_part(path, False)) is not None:
                    ledger.files[path].checksums = [checksum(found)]
                elif not ledger.files[path].checksums:
                    del ledger.files[path]


def _content_change(path: str, spec: Params) -> Change | None:
    found = our_part(path, False)
    secret = spec["secret_base64"] is not None or bool(spec["random_bytes"])
    if secret:
        fresh = os.urandom(spec["random_bytes"] or 1)
        fresh = fresh.hex().encode() if spec.get("random_as_hex") else fresh
        data = base64.b64decode(spec["secret_base64"] or "") or found or fresh
    elif spec["block"] is None:
        data = os.fsencode(spec["content"])
    else:
        data = os.fsencode(with_block(os.fsdecode(found or b""), spec["block"], spec["disable_lines"]))
    write = partial(_write, path, data, spec, secret)
    if data != found and secret:
        return Change(path, "" if found is None else "another secret", "a secret", write)
    if data != found:
        return Change(path, (found or b"").decode(errors="replace"), data.decode(errors="replace"), write)
    # An edit that the inventory has caught up with, or a write that was cut off before its last entry.
    entry = Ledger.load().files.get(path)
    if entry and entry.checksums != [checksum(_ours_in(data, spec))]:
        return Change(f"the record of {path}", "out of date", "current", partial(_record, path, data, spec, secret))
    return None


def _write(path: str, data: bytes, spec: Params, secret: bool) -> None:
    target, block = Path(os.path.realpath(path)), spec["block"] is not None
    with edited() as ledger:
        found = our_part(path, False)
        if block and path not in ledger.files:
            unterminated = bool(found) and not os.fsdecode(found or b"").endswith("\n")
            ledger.files[path] = OwnedFile(block=True, existed=found is not None, unterminated=unterminated)
        backup = _make_way(path, ledger)
        entry = ledger.files.setdefault(path, OwnedFile(original=backup))
        parts = (our_part(path, block), _ours_in(data, spec))
        entry.checksums, entry.inherited = [checksum(it) for it in parts if it is not None], False
        ledger.note_folders(target.parent)
    mode, owner, group = _permissions(target, spec)
    replace_file(target, data, int(mode, 8), _ids(owner, group))
    _relabel(target)
    _record(path, data, spec, secret)


def _record(path: str, data: bytes, spec: Params, secret: bool) -> None:
    with edited() as ledger:
        ledger.files[path].checksums = [checksum(_ours_in(data, spec))]
        if not secret:
            replace_file(copy_of(path), _ours_in(data, spec), 0o600)


def _ours_in(data: bytes, spec: Params) -> bytes:
    return data if spec["block"] is None else os.fsencode(block_of(os.fsdecode(data)))


def _make_way(path: str, ledger: Ledger) -> str | None:
    """Refuse what is not ours to change. Back up all that we cannot prove to have written, and return the backup."""
    if (conflict := conflict_at(path, ledger)) and path not in CONSENT.replace:
        raise LaunchError(conflict.problem())
    entry = ledger.files.get(path, OwnedFile())
    found = our_part(path, entry.block)
    if found is None or (checksum(found) in entry.checksums and not entry.inherited):
        return None
    return back_up(path)


def _remove(path: str) -> None:
    target = Path(os.path.realpath(path))
    with edited() as ledger:
        entry, found = ledger.files[path], our_part(path, False)
        original = our_part(entry.original, False) if entry.original else None
        # Else a run that was cut off has put it back already.
        if original is None or found != original:
            _make_way(path, ledger)
        theirs = without_block(os.fsdecode(found or b""), entry.unterminated) if entry.block else ""
        if entry.original and original is not None:
            copy_file(Path(entry.original), target)
        elif entry.original:
            raise LaunchError.of(f"{entry.original}, the backup of {path}, is gone", "List the file in `rdma_keep`.")
        elif entry.block and found is not None and (theirs or entry.existed):
            mode, owner, group = _permissions(target, {})
            replace_file(target, os.fsencode(theirs), int(mode, 8), _ids(owner, group))
        else:
            Path(path).unlink(missing_ok=True)
        _relabel(target)
        copy_of(path).unlink(missing_ok=True)
        del ledger.files[path]


def _relabel(path: Path) -> None:
    if os.path.exists("/sys/fs/selinux/enforce") and has("restorecon") and path.exists():
        run("restorecon", str(path))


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


def _make_directory(path: Path, spec: Params) -> None:
    with edited() as ledger:
        ledger.note_folders(path)
    make_folder(path)
    _set_permissions(path, {**spec, "mode": spec["new_mode"] or spec["mode"]})


def _set_permissions(path: Path, spec: Params) -> None:
    mode, owner, group = _permissions(path, spec)
    os.chown(path, *_ids(owner, group))
    path.chmod(int(mode, 8))
