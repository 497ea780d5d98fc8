"""The check of Grafana's data source, against a stand-in that gives Grafana's replies."""

import base64
import contextlib
import http.server
import threading

import pytest

from rdma_launch.errors import LaunchError
from rdma_launch.host.grafana import wait_for_data_source

NO_PLUGIN = (404, '{"statusCode":404,"messageId":"plugin.notRegistered"}')
NO_PROMETHEUS = (400, '{"status":"ERROR","message":"connection refused"}')


@contextlib.contextmanager
def grafana(*replies):
    logins = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = replies[len(logins)]
            logins.append(base64.b64decode(self.headers["Authorization"].split()[1]))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(body.encode())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}", logins
        finally:
            server.shutdown()


def test_it_waits_for_an_answer_and_tries_a_changed_password_only_once():
    with grafana(NO_PROMETHEUS, (200, '{"status":"OK"}'), (401, "")) as (address, logins):
        wait_for_data_source(address, b"first")
        wait_for_data_source(address, b"old: one")
    assert logins == [b"admin:first", b"admin:first", b"admin:old: one"]


@pytest.mark.parametrize(("reply", "words"), [(NO_PLUGIN, "lacks its Prometheus plug-in"), (NO_PROMETHEUS, "refused")])
def test_a_port_that_listens_is_not_enough(reply, words):
    with grafana(reply) as (address, _), pytest.raises(LaunchError, match=words):
        wait_for_data_source(address, b"secret", patience_s=0)
