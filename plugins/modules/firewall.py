from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from ..module_utils.firewalls import excerpt, firewalld_changes, openings_of, ufw_changes, ufw_runs, ufws_share
from ..module_utils.managed_files import whole_file
from ..module_utils.outcome import Outcome, Params, run_module
from ..module_utils.rdma_launch.fabric.facts import FIRST_PORT
from ..module_utils.rdma_launch.host.nftables import RULES, Opening, nftables_changes
from ..module_utils.rdma_launch.host.system import Change, load_state, locked, run, save_state
from ..module_utils.services import service_changes
from ..module_utils.survey import first_local_port

DOCUMENTATION = """
module: firewall
short_description: Open ports to the cluster's members, in whichever of firewalld, ufw and nftables runs
description: Internal to the roles. It turns no firewall on, closes nothing, and removes only rules of its own.
author: rdma-launch
"""
OPTIONS = {
    # `absent` needs no other option.
    "state": {"choices": ["present", "absent"], "default": "present"},
    # Each with its prefix length.
    "networks": {"type": "list", "elements": "str", "default": []},
    # Such as udp/4791 or tcp/6817-6819. tcp/jobs stands for the launcher's ports and the ephemeral ones.
    "ports": {"type": "list", "elements": "str", "default": []},
    # Ports that are open to networks of their own, such as {"tcp/9100": ["10.0.0.1/32"]}.
    "other_ports": {"type": "dict", "default": {}},
}
_UNIT = Path("/etc/systemd/system/rdma-launch-firewall.service")
_UNIT_TEXT = """\
[Unit]
Description=The cluster's openings in nftables
After=nftables.service netfilter-persistent.service iptables.service ufw.service
Before=slurmd.service slurmctld.service
PartOf=nftables.service
ReloadPropagatedFrom=nftables.service

[Service]
Type=oneshot
RemainAfterExit=yes
Environment=PYTHONPATH=/opt/rdma-launch/kit
ExecStart=/usr/bin/python3 -m rdma_launch.host.boot firewall
ExecReload=/usr/bin/python3 -m rdma_launch.host.boot firewall

[Install]
WantedBy=multi-user.target nftables.service
"""


def work(params: Params, outcome: Outcome) -> None:
    present = params["state"] == "present"
    jobs = f"{min(FIRST_PORT, first_local_port())}-65535"
    ports = [port.replace("jobs", jobs) for port in params["ports"] if present]
    others = [it for port, each in params["other_ports"].items() if present for it in openings_of(each, [port])]
    openings = sorted({*openings_of(params["networks"], ports), *others})
    with locked("firewall"):
        ufw = present and ufw_runs()
        in_ufw = ufws_share(openings) if ufw else []
        outcome.apply(firewalld_changes(params["networks"], ports, others))
        outcome.apply(_stored_changes(openings))
        # Before ufw, which empties its own chains for a moment with each rule that it is given.
        outcome.apply(nftables_changes(openings))
        outcome.apply(ufw_changes(in_ufw) if ufw or not present else [])
    # The unit takes the lock itself.
    outcome.apply(_unit_changes(present, outcome.check_mode))


def _stored_changes(openings: Sequence[Opening]) -> Iterator[Change]:
    """Store the openings for the unit, in the form that every release's package reads."""
    found, wanted = set(load_state(RULES).get("openings", [])), list(map(str, openings))
    if found != set(wanted):
        save = partial(save_state, RULES, {"openings": wanted} if wanted else {})
        yield Change("the openings at boot", excerpt(found - set(wanted)), excerpt(set(wanted) - found), save)


def _unit_changes(present: bool, check_mode: bool) -> Iterator[Change]:
    service = {"name": _UNIT.name, "state": "started" if present else "stopped", "when": True}
    if not present and _UNIT.exists():
        yield from service_changes([service], False)
    edits = list(whole_file(_UNIT, _UNIT_TEXT if present else None))
    yield from edits
    if edits and not check_mode:
        run("systemctl", "daemon-reload")
    if present:
        yield from service_changes([service], False)


if __name__ == "__main__":
    run_module(OPTIONS, work)
