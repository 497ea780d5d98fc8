"""Our own block of lines, in a file that is someone else's."""

from __future__ import annotations

import re

_BEGIN, _END = "# BEGIN rdma-launch", "# END rdma-launch"
_DISABLED = "# rdma-launch disabled: "
_BLOCK = re.compile(rf"^{_BEGIN}(?::[^\n]*)?\n.*?^{_END}$\n?", re.MULTILINE | re.DOTALL)


def block_of(text: str) -> str:
    """Return the block with its markers, or empty text."""
    return "".join(_BLOCK.findall(text))


def with_block(text: str, block: str, disable_lines: str | None = None) -> str:
    """Put the block in the place of ours, or at the end. Lines of the site's that match the pattern become comments."""
    ours = f"{_BEGIN}\n{block.strip()}\n{_END}\n" if block.strip() else ""
    before, *after = _BLOCK.split(text)
    theirs = [before if before.endswith("\n") or not before or not ours else before + "\n", "".join(after)]
    if disable_lines:
        theirs = [re.sub(f"(?m)^(?={disable_lines})", _DISABLED, part) for part in theirs]
    return ours.join(theirs)


def without_block(text: str, unterminated: bool = False) -> str:
    """Undo `with_block`. If the last line had no end before and the block is still last, it has none again."""
    theirs = re.sub(f"(?m)^{_DISABLED}", "", _BLOCK.sub("", text))
    return theirs.removesuffix("\n") if unterminated and text.endswith(f"{_END}\n") else theirs
