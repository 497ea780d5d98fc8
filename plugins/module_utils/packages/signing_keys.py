"""A repository's OpenPGP keys, cut down to those whose fingerprints are pinned. A bare node has no gpg."""

from __future__ import annotations

import base64
import binascii
import hashlib
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..rdma_launch.errors import LaunchError
from .sources import Repository, Sources

_PUBLIC_KEY_PACKET = 6
_BEGIN, _END = "-----BEGIN PGP PUBLIC KEY BLOCK-----", "-----END PGP PUBLIC KEY BLOCK-----"


def write_key(repository: Repository, sources: Sources, target: Path) -> None:
    key = repository.key or ""
    if _BEGIN in key:
        data = key.encode()
    elif "://" in key:
        if not key.startswith("https://") and not repository.fingerprints:
            raise LaunchError.of(f"the key {key} could be anyone's", "Give its fingerprint, or an https URL.")
        data = _download_keys(repository, sources, target)
    else:
        data = Path(key).read_bytes()
    target.write_text(trusted_keys(data, repository.fingerprints))


def _download_keys(repository: Repository, sources: Sources, target: Path) -> bytes:
    found, errors = [], []
    for url in [repository.key or "", *(() if sources.only_mirrors else repository.more_keys)]:
        try:
            sources.download(url, target)
        except LaunchError as error:
            errors.append(error)
            continue
        found.append(_without_armour(target.read_bytes()))
        if repository.fingerprints:
            break
    if not found:
        raise errors[0]
    return b"".join(found)


def trusted_keys(data: bytes, fingerprints: Sequence[str]) -> str:
    keys = split_keys(data)
    pinned = {fingerprint.replace(" ", "").upper() for fingerprint in fingerprints}
    kept = [packets for fingerprint, packets in keys.items() if not pinned or fingerprint in pinned]
    if not kept:
        raise LaunchError.of(
            f"the repository's key is {', '.join(keys) or 'no OpenPGP key'}, not {', '.join(sorted(pinned)) or 'one'}",
            "If the vendor has changed its key, confirm the new fingerprint with them, and set it in the inventory.",
        )
    return "".join(map(_armoured, kept))


def split_keys(data: bytes) -> dict[str, bytes]:
    """Each primary key's fingerprint, and its packets with those of its subkeys and signatures."""
    keys: dict[str, bytes] = {}
    fingerprint = None
    for tag, body, whole in _packets(_without_armour(data)):
        if tag == _PUBLIC_KEY_PACKET:
            # Version 4 is what apt and rpm read.
            hashed = b"\x99" + (len(body) & 0xFFFF).to_bytes(2, "big") + body
            fingerprint = hashlib.sha1(hashed, usedforsecurity=False).hexdigest().upper()
        if fingerprint:
            keys[fingerprint] = keys.get(fingerprint, b"") + whole
    return keys


def _without_armour(data: bytes) -> bytes:
    blocks = re.findall(f"{_BEGIN}(.*?){_END}".encode(), data, re.DOTALL)
    bodies = (
        [line for line in block.splitlines() if b":" not in line and line.strip()[:1] != b"="] for block in blocks
    )
    try:
        return b"".join(base64.b64decode(b"".join(lines) + b"==") for lines in bodies) if blocks else data
    except binascii.Error:
        return b""


def _packets(data: bytes) -> Iterator[tuple[int, bytes, bytes]]:
    """RFC 4880, section 4.2. It stops at the first thing that is no whole packet."""
    while len(data) > 2 and data[0] & 0x80:
        if not data[0] & 0x40:
            tag, start = data[0] >> 2 & 0xF, 1 + (1 << (data[0] & 3))
            length = int.from_bytes(data[1:start], "big")
        elif data[1] < 192:
            tag, start, length = data[0] & 0x3F, 2, data[1]
        elif data[1] < 224:
            tag, start, length = data[0] & 0x3F, 3, (data[1] - 192 << 8) + data[2] + 192
        else:
            tag, start, length = data[0] & 0x3F, 6, int.from_bytes(data[2:6], "big")
        if start + length > len(data):
            return
        yield tag, data[start : start + length], data[: start + length]
        data = data[start + length :]


def _armoured(data: bytes) -> str:
    checksum = 0xB704CE  # CRC-24, which rpm insists on.
    for byte in data:
        checksum ^= byte << 16
        for _ in range(8):
            checksum = checksum << 1 ^ (0x1864CFB if checksum & 0x800000 else 0)
    lines = textwrap.wrap(base64.b64encode(data).decode(), 64)
    return "\n".join([_BEGIN, "", *lines, "=" + base64.b64encode(checksum.to_bytes(3, "big")).decode(), _END, ""])
