"""Sets a rail's link again after a network manager has configured it: the one that its argument names, or all.

It sets only the MTU, address and routes, and leaves alone a link that someone has taken down.
"""

from __future__ import annotations

import sys
import time

from ..errors import LaunchError
from .links import is_up
from .policy import Policy
from .rails import POLICY, settable_link_changes
from .system import load_state, locked

# networkd signals its work as it begins, and a signal that comes while we run is lost.
_PAUSES_S = (0.2, 2)


def restore_links(name: str | None = None) -> None:
    """Apply the stored policy's link settings again, to this link or else to all."""
    with locked("rails"):
        stored = load_state(POLICY)
        policy = Policy.from_json(stored or {"fabric": ""})
        for index, rail in enumerate(policy.rails):
            if rail.interface and name in (None, rail.interface, rail.carrier) and is_up(rail.interface):
                for change in settable_link_changes(rail, index, policy):
                    change.apply()
                    print(f"{change.what}: {change.found} -> {change.wanted}", flush=True)


if __name__ == "__main__":
    try:
        if sys.argv[1:]:
            restore_links(sys.argv[1])
        else:
            for pause_s in _PAUSES_S:
                time.sleep(pause_s)
                restore_links()
    except LaunchError as error:
        sys.exit(str(error))
