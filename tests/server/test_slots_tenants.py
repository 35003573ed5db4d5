"""A server's connections never share a slot."""

import httpx
import pytest
from support_serve import TOKEN, serving

import hutch

# On `landlock`, each sandbox's workdir has a random name of its own.
WHERE = "import os; print(os.getcwd())"
RUNS = 6


@pytest.fixture(scope="module")
def server(landlock):
    with serving("--backend", "landlock", token=TOKEN) as server:
        yield server


def assert_each_has_its_own(*runners):
    used = [set() for _ in runners]
    for _ in range(RUNS):
        for slots, run in zip(used, runners, strict=True):
            slots.add(run())
    assert len(set().union(*used)) == sum(map(len, used))
    assert max(map(len, used)) < RUNS  # so each does reuse one


def over_http(client):
    return lambda: client.post("/v1/run", json={"code": WHERE}).json()["stdout"]


def over_link(remote):
    return lambda: hutch.run(WHERE, backend=remote).check().stdout


def new_client(server):
    return httpx.Client(base_url=server.url, headers=server.http.headers, trust_env=False)


def test_http_connections_never_share_a_slot(server):
    with new_client(server) as first, new_client(server) as second:
        assert_each_has_its_own(over_http(first), over_http(second))


def test_a_slot_is_not_passed_on_when_its_connection_closes(server):
    used = []
    for _ in range(3):
        with new_client(server) as client:
            used.append({over_http(client)() for _ in range(4)})
    assert len(set().union(*used)) == sum(map(len, used))


def test_links_never_share_a_slot(server):
    by_name = hutch.Remote(server.url.replace("127.0.0.1", "localhost"), token=TOKEN)
    with new_client(server) as client:
        assert_each_has_its_own(over_link(server.remote), over_link(by_name), over_http(client))


def test_a_batch_shares_no_slot_with_another_connection(server):
    def batch(client):
        body = {"code": WHERE, "cases": [{"stdin": "", "expected": ""}] * 8, "fail_fast": False}
        cases = client.post("/v1/judge", json=body).json()["cases"]
        return {case["result"]["stdout"] for case in cases}

    with new_client(server) as first, new_client(server) as second:
        used = [batch(client) for client in (first, second, first, second)]
    assert not (used[0] | used[2]) & (used[1] | used[3])
    assert len(used[0] | used[2]) < 16
