"""Waits until Grafana's data source answers. Its arguments are ADDRESS:PORT and PASSWORD_FILE."""

import base64
import http.client
import sys
import time
from pathlib import Path

from ..errors import LaunchError

_HEALTH = "/api/datasources/uid/rdma-launch/health"
# Grafana's first start builds its database.
_PATIENCE_S = 100


def wait_for_data_source(address: str, password: bytes, patience_s: float = _PATIENCE_S) -> None:
    """Have Grafana query Prometheus, which takes its plug-in, the data source and Prometheus itself."""
    headers = {"Authorization": f"Basic {base64.b64encode(b'admin:' + password).decode()}"}
    deadline = time.monotonic() + patience_s
    while True:
        connection = http.client.HTTPConnection(address, timeout=10)
        try:
            connection.request("GET", _HEALTH, headers=headers)
            reply = connection.getresponse()
            # The password has been changed in Grafana, so we cannot ask. More tries would lock its admin out.
            if reply.status in (http.client.OK, http.client.UNAUTHORIZED):
                return
            problem = f"Grafana's data source does not answer: {reply.read(300).decode(errors='replace').strip()}"
        except (OSError, http.client.HTTPException) as error:
            problem = f"Grafana has not come up: {error}"
        finally:
            connection.close()
        if time.monotonic() > deadline:
            fix = "See `journalctl -u grafana-server -u prometheus`."
            if "plugin" in problem:
                fix = f"This Grafana lacks its Prometheus plug-in: install another release. {fix}"
            raise LaunchError.of(problem, fix)
        time.sleep(0.5)


if __name__ == "__main__":
    try:
        wait_for_data_source(sys.argv[1], Path(sys.argv[2]).read_bytes().strip())
    except LaunchError as error:
        sys.exit(str(error))
