"""Whether the kernel will accept a driver's modules, known before the working ones are taken away."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Literal

from ..operating_system import System
from ..rdma_launch.errors import LaunchError
from ..rdma_launch.util.files import read

# Who signs a driver's modules. NVIDIA's tools that rebuild them do not.
Signer = Literal["dkms", "nvidia", "nobody"]

_ROOT = Path("/")
_VARIABLES = "sys/firmware/efi/efivars"


def enforces_signatures(root: Path = _ROOT) -> bool:
    def is_set(variable: str) -> bool:
        # Four bytes of attributes come first.
        return any(_content(it)[4:] == b"\x01" for it in root.glob(f"{_VARIABLES}/{variable}-*"))

    locked_down = re.search(r"\[(integrity|confidentiality)\]", read(root / "sys/kernel/security/lockdown") or "")
    if locked_down or read(root / "sys/module/module/parameters/sig_enforce") == "Y":
        return True
    # `mokutil --disable-validation` sets the second.
    return is_set("SecureBoot") and not is_set("MokSBStateRT")


def require_trusted_signer(title: str, signer: Signer, system: System, root: Path = _ROOT) -> None:
    if not enforces_signatures(root):
        return
    if signer == "dkms":
        path = _dkms_certificate(system, root)
        certificate = _content(root / path.lstrip("/"))
        if certificate and _is_enrolled(certificate, root):
            return
        why = f"DKMS's certificate, {path}, {'is not enrolled' if certificate else 'does not exist yet'}"
        fix = f"{'Enrol it' if certificate else 'Make it as docs/drivers.md shows, enrol it'} with `mokutil --import "
        fix += f"{path}`, and confirm that on the console at the next boot"
    elif signer == "nvidia":
        if b"Mellanox" in _enrolled(root):
            return
        why, fix = "NVIDIA's certificate is not enrolled", "Enrol mlnx_signing_key_pub.der with `mokutil --import`"
    else:
        why, fix = "modules that are rebuilt here are unsigned", "Use DOCA 3.2 or later, which DKMS signs"
    raise LaunchError.of(
        f"Secure Boot would keep {title} from loading: {why}. Nothing was installed", f"{fix}; or turn Secure Boot off."
    )


def _dkms_certificate(system: System, root: Path) -> str:
    files = [root / "etc/dkms/framework.conf", *sorted(root.glob("etc/dkms/framework.conf.d/*.conf"))]
    text = "\n".join(read(file) or "" for file in files)
    if named := re.findall(r"""^\s*mok_certificate=["']?([^"'\s]+)""", text, re.MULTILINE):
        return str(re.sub(r"\$\{?kernelver\}?", system.kernel, named[-1]))
    return "/var/lib/shim-signed/mok/MOK.der" if system.distribution == "ubuntu" else "/var/lib/dkms/mok.pub"


def _is_enrolled(certificate: bytes, root: Path) -> bool:
    # A key that was built into the kernel shows only here, by the identifier that its certificate holds.
    known = re.findall(r"asymmetri .*: ((?:[0-9a-f]{2}){16,}): X509", read(root / "proc/keys") or "")
    return certificate in _enrolled(root) or any(bytes.fromhex(it) in certificate for it in known)


def _enrolled(root: Path) -> bytes:
    """The firmware's and shim's lists, which hold each certificate whole."""
    lists = (f"{_VARIABLES}/MokListRT*", f"{_VARIABLES}/db-*", "sys/firmware/efi/mok-variables/MokListRT")
    return b"".join(_content(path) for pattern in lists for path in root.glob(pattern))


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
