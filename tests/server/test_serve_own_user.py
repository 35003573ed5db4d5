"""Without a token, a server answers only to the user who started it."""

import socket

import httpx
import pytest
from support_serve import TOKEN, serving

from hutch._cli import main

VISIT = """
import http.client, sys
host, port, token = sys.argv[1:]
link = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13",
        "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA=="}
run = '{"code": "", "language": "python"}'
for method, path, body, more in [
    ("GET", "/health", None, {}), ("GET", "/metrics", None, {}), ("POST", "/v1/run", run, {}),
    ("POST", "/run_code", run, {}), ("GET", "/v1/link", None, link),
]:
    headers = {"Host": "localhost", "Content-Type": "application/json", **more}
    connection = http.client.HTTPConnection(host, int(port))
    connection.request(method, path, body, headers | {"Authorization": "Bearer " + token})
    print(connection.getresponse().status)
"""


def statuses_for(user, host, server):
    done = user.run("-c", VISIT, host, str(server.port), TOKEN)
    assert not done.stderr
    return [int(status) for status in done.stdout.split()]


@pytest.mark.parametrize(
    ("listens", "dialled"),
    [("127.0.0.1", "127.0.0.1"), ("::1", "::1"), ("127.0.0.1", "::ffff:127.0.0.1")],
    ids=["ipv4", "ipv6", "ipv4-as-java-dials-it"],
)
def test_another_user_gets_only_health(ordinary_user, listens, dialled):
    if ":" in dialled and not socket.has_dualstack_ipv6():
        pytest.skip("there is no IPv6")
    with serving("--host", listens) as server:
        assert statuses_for(ordinary_user, dialled, server) == [200, 403, 403, 403, 403]
        assert server.metric('hutch_commands_total{status="ok"}') == 0
        url = httpx.URL(scheme="http", host=dialled, port=server.port, path="/v1/run")
        own = server.http.post(url, json={"code": "print(1)"}, headers={"Host": "localhost"})
        assert own.json()["stdout"] == "1\n"


def test_a_token_lets_another_user_in(ordinary_user):
    with serving(token=TOKEN) as server:
        assert statuses_for(ordinary_user, "127.0.0.1", server) == [200, 200, 200, 200, 101]


def test_a_system_that_cannot_tell_users_apart_needs_a_token(capfd, monkeypatch):
    monkeypatch.delenv("HUTCH_TOKEN", raising=False)
    monkeypatch.delattr(socket, "AF_NETLINK", raising=False)
    assert main(["serve", "--port", "0", "--backend", "none-should-it-get-so-far"]) == 125
    assert "set HUTCH_TOKEN" in capfd.readouterr().err
