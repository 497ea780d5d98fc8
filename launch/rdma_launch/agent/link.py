"""Finding the supervisor. The way that works also shows which interface reaches the other nodes."""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Callable

from rdma_launch.channel import Channel, ChannelLost
from rdma_launch.errors import LaunchError
from rdma_launch.run.plan import Briefing

_CONNECT_TIMEOUT_S = 3.0


def connect(briefing: Briefing, given_up: Callable[[], bool]) -> tuple[Channel, str]:
    """The channel, and the head's address that answered."""
    secret = bytes.fromhex(briefing.secret)
    # Short of the supervisor's deadline, so that it can pass on what we found.
    deadline = time.monotonic() + briefing.plan.start_timeout_s / 2
    failures: dict[str, str] = {}
    while True:
        for address in briefing.addresses:
            try:
                connection = socket.create_connection((address, briefing.port), _CONNECT_TIMEOUT_S)
                return Channel(connection, secret, False, briefing.plan.silence_timeout_s), address
            except (OSError, ChannelLost) as error:
                failures[address] = getattr(error, "strerror", None) or str(error)
        # The supervisor listens before any agent starts, so a refusal will not pass.
        refused = set(failures.values()) == {os.strerror(errno.ECONNREFUSED)}
        if refused or given_up() or time.monotonic() > deadline:
            tried = ", ".join(f"{address} ({why})" for address, why in failures.items())
            raise LaunchError.of(
                f"cannot reach {briefing.head} on TCP port {briefing.port}: {tried}",
                "Allow TCP between the job's nodes, or name a shared network with `interface`.",
            )
        time.sleep(0.5)
