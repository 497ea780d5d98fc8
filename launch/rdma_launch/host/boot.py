"""Restores `rails` or `firewall`, as its argument says: at boot, and after a driver or nftables restarts."""

import sys
import time
from pathlib import Path

from ..errors import LaunchError
from ..fabric.adapters import read_ports
from .nftables import RULES, Opening, nftables_changes
from .policy import Policy, label_of, port_of
from .rails import POLICY, converge
from .system import load_state, locked

# A driver brings its cards up one after another.
_PATIENCE_S = 90


def restore_rails() -> None:
    """Apply the stored policy, and keep trying until every rail has its port."""
    deadline = time.monotonic() + _PATIENCE_S
    while stored := load_state(POLICY):
        policy = Policy.from_json(stored)
        try:
            for change in converge(policy):
                print(f"{change.what}: {change.found} -> {change.wanted}", flush=True)
            ports = read_ports(Path("/"))
            if missing := [label_of(rail, None) for rail in policy.rails if not port_of(rail, ports)]:
                raise LaunchError.of(f"no RDMA port for {', '.join(missing)}", "Check the card and its driver.")
            return
        except LaunchError:
            if time.monotonic() > deadline:
                raise
            time.sleep(2)


def restore_firewall() -> None:
    """Put our stored openings back into the host's nftables chains."""
    with locked("firewall"):
        for change in nftables_changes([Opening.parse(text) for text in load_state(RULES).get("openings", [])]):
            change.apply()
            print(f"{change.what}: {change.wanted}")


if __name__ == "__main__":
    try:
        {"rails": restore_rails, "firewall": restore_firewall}[sys.argv[1]]()
    except LaunchError as error:
        sys.exit(str(error))
