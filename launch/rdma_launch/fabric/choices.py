"""What a site or a user chose for NCCL before the kit came, and where that stands against what the kit derives.

An inherited value stands, as it would under a plain sbatch script, unless it cannot work on this node or goes against
the site file. Whatever is replaced becomes a finding.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..findings import Finding
from ..site_file import Site
from .facts import INFINIBAND, ROCE, NodeFacts, Port
from .rails import choose_rails, is_named
from .settings import Setting, Settings

REPLACED = "inherited-replaced"

_CHANNEL_MAXIMA = ("NCCL_MAX_NCHANNELS", "NCCL_MAX_NRINGS", "NCCL_MAX_CTAS")
_OTHER_CHANNEL_MINIMA = ("NCCL_MIN_NRINGS", "NCCL_MIN_CTAS")


@dataclass(frozen=True)
class Wishes:
    """Holds what the job, and the shell that started it, say about the network."""

    env: Mapping[str, str] = field(default_factory=dict)
    # From the shell, `setup`, NCCL's files and the image.
    inherited: Mapping[str, str] = field(default_factory=dict)
    # Where each inherited value is from, and why one should not stand.
    origins: Mapping[str, str] = field(default_factory=dict)
    flaws: Mapping[str, str] = field(default_factory=dict)
    interface: str | None = None
    interface_reason: str = "chosen by name"
    # Whether the job or the site file named the interface.
    interface_named: bool = True
    tcp_because: str | None = None

    def origin(self, name: str) -> str:
        """Say in a few words where an inherited variable was set."""
        return self.origins.get(name, "the shell or `setup`")

    def sound(self, name: str) -> str | None:
        """Return the inherited value, if there is one without a flaw."""
        return None if name in self.flaws else self.inherited.get(name) or None


def number(text: str) -> int | None:
    """Read the whole text as C's strtoll does, so that 010 is 8."""
    found = re.fullmatch(r"\s*([+-]?)(0[xX][0-9a-fA-F]{1,16}|0[0-7]{0,22}|[1-9][0-9]{0,18})\s*", text)
    if not found:
        return None
    digits = found[2].lower()
    return int(found[1] + digits, 16 if digits.startswith("0x") else 8 if digits.startswith("0") else 10)


def selects_port(setting: str, device: str, port: int | None = None) -> bool:
    """Match a name as NCCL_IB_HCA and NCCL_SOCKET_IFNAME do: by prefix, unless `=` leads the list; `^` inverts it."""
    inverted, listed = setting.startswith("^"), setting.removeprefix("^")
    exact = listed.startswith("=")
    items = [item.split(":") for item in listed.removeprefix("=").split(",") if item]
    matched = any(
        (device == name if exact else device.startswith(name)) and (port is None or rest[:1] in ([], [""], [str(port)]))
        for name, *rest in items
    )
    return (matched or not items) != inverted


def weigh_hcas(value: str, facts: NodeFacts, site: Site) -> tuple[list[Port], str | None]:
    """Return the ports that the job may use of those that NCCL_IB_HCA takes, and why that is not all of them."""
    usable = [port for port in facts.ports if port.active and port.kind in (INFINIBAND, ROCE)]
    taken = [port for port in usable if selects_port(value, port.device, port.number)]
    if not taken:
        return [], "it matches no active port here"
    # The whole node's rails: a site's list also holds those beside other jobs' GPUs.
    rails = choose_rails(facts.ports, [replace(gpu, granted=False) for gpu in facts.gpus], site).active
    allowed = [port for port in taken if site.fabric in (None, port.kind)]
    if site.hcas:
        allowed = [port for port in allowed if is_named(port, site.hcas)]
    elif any(port in rails for port in allowed):
        # A port that is named in full is meant. One that a prefix or an exclusion sweeps in with the rails is not.
        named = [item.partition(":")[0] for item in value.removeprefix("=").split(",")]
        allowed = [port for port in allowed if port in rails or port.device in named]
    if len({port.kind for port in allowed}) > 1:
        allowed = [port for port in allowed if port in rails]
    if others := [port.name for port in taken if port not in allowed]:
        return allowed, f"it takes {', '.join(others)}, outside the compute fabric"
    return allowed, None


def weigh_interface(name: str, value: str, ours: str, reaching: Sequence[str]) -> str | None:
    """Say why an inherited NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME should give way to our interface, if it should."""
    if name == "GLOO_SOCKET_IFNAME":
        fits = set(value.split(",")) <= set(reaching)
    elif value.startswith("^") and selects_port(value, ours):
        return f"of the interfaces that it allows, {ours} is known to reach the other nodes"
    else:
        fits = any(selects_port(value, interface) for interface in reaching)
    return None if fits else "it names no interface here that reaches other nodes"


def with_inherited(derived: Settings, wishes: Wishes) -> Settings:
    """Put each sound inherited value in the place of the derived one, unless that is firm."""
    settings = dict(derived)
    for name, ours in derived.items():
        value = wishes.sound(name)
        if value and value != ours.value and not ours.firm:
            settings[name] = Setting(value, f"from {wishes.origin(name)}, in place of {ours.value}", "inherited")
    return settings


def limits_channels(variables: Mapping[str, str], our_minimum: str) -> bool:
    """Say whether our NCCL_MIN_NCHANNELS would undo a choice. NCCL applies it last, over every maximum."""
    maxima = [number(variables.get(name, "")) for name in _CHANNEL_MAXIMA]
    return any(variables.get(name) for name in _OTHER_CHANNEL_MINIMA) or any(
        maximum is not None and 0 <= maximum < int(our_minimum) for maximum in maxima
    )


def replacements(settings: Settings, site: Site, wishes: Wishes) -> Iterator[Finding]:
    """Name each value that the job would have had without the kit, and does not get."""
    for name, setting in settings.items():
        if setting.source == "job":
            continue
        # Only the move to TCP beats the job file and the site file.
        forced, why = setting.source == "forced", setting.reason
        if forced and name in wishes.env:
            value, origin = wishes.env[name], "the job file"
        elif forced and name in site.env:
            value, origin = site.env[name], "the site file"
        else:
            value, origin, why = wishes.inherited.get(name, ""), wishes.origin(name), wishes.flaws.get(name, why)
        fix = "On TCP, all nodes must agree on it." if forced else "To keep it, put it in the job's `env`."
        if value and value != setting.value:
            message = f"{name}={value} from {origin} gives way to {setting.value}: {why}."
            yield Finding(message, fix, id=REPLACED, severity="info" if setting.harmless else "warning")
