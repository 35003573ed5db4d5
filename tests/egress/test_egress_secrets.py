"""Secrets: the server gets the value, and the code never does."""

import base64
import gzip
import json
import os
import subprocess
import sys
import threading
import zlib

import pytest
import trustme
from support_network import AUTHORITY, PRELUDE, WebServer, inside, running

import hutch
from hutch._egress.refusals import Denied
from hutch._egress.vault import Vault
from hutch._model.hosts import Target

VALUE = "sk-Live/4f9a+b7c1d2e3"
CALL = "print(get(sys.argv[1], Authorization='Bearer ' + os.environ['KEY']))"


def secrets(*hosts):
    return {"KEY": hutch.Secret(VALUE, hosts=hosts)}


def authorization(server):
    return server.seen[-1].headers["Authorization"]


def placeholder(box):
    return box.exec("printf %s $KEY").stdout


@pytest.fixture
def box(sandbox, tls):
    return sandbox(secrets=secrets(tls.host))


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", ["native", "bubblewrap", "docker", "gvisor"])
def test_the_value_reaches_its_host_and_nothing_else(
    sandbox, backend_named, name, tls, events, caplog, tmp_path
):
    caplog.set_level("DEBUG")
    label = os.urandom(8).hex()
    box = sandbox(secrets=secrets(tls.host), backend=backend_named(name, label=label))
    echoed = json.loads(inside(box, CALL, f"{tls.url}/echo"))
    assert authorization(tls) == f"Bearer {VALUE}"
    assert echoed["Authorization"] == f"Bearer {placeholder(box)}"
    assert [e.secrets for e in events if e.kind == "network.allowed"] == [(), ("KEY",)]
    within = box.exec("env; cat /proc/*/environ /proc/*/cmdline /tmp/.hutch-network/*").stdout
    assert "BEGIN CERTIFICATE" in within and "PRIVATE KEY" not in within
    box.snapshot(tmp_path / "state.tar")
    traces = [within, events, caplog.text, box, box.policy, secrets(tls.host)]
    traces.append((tmp_path / "state.tar").read_bytes())
    if name in ("docker", "gvisor"):
        listing = ["docker", "ps", "-q", "--filter", f"label=box={label}"]
        (container,) = subprocess.check_output(listing, text=True).split()
        traces.append(subprocess.check_output(["docker", "inspect", container]))
    assert VALUE not in repr(traces)


def test_other_hosts_and_plain_http_get_only_the_placeholder(sandbox, tls, web):
    other = f"127.0.0.1:{tls.port}"
    box = sandbox(network=[tls.host, web.host, other], secrets=secrets("localhost"))
    for url, server in ((web.url, web), (f"https://{other}", tls)):
        inside(box, CALL, f"{url}/echo")
        assert authorization(server) == f"Bearer {placeholder(box)}"
    issuer = """
sock = ssl.create_default_context().wrap_socket(tunnel(sys.argv[1]), server_hostname=sys.argv[2])
print(sock.getpeercert()["issuer"])
"""
    assert "hutch sandbox" in inside(box, issuer, tls.host, "localhost")
    assert "trustme" in inside(box, issuer, other, "127.0.0.1")


def test_other_hosts_stay_trusted_when_the_authorities_are_a_folder(
    sandbox, tls, tmp_path, monkeypatch
):
    (folder := tmp_path / "certs").mkdir()
    AUTHORITY.cert_pem.write_to_path(folder / "0123abcd.0")
    monkeypatch.setenv("SSL_CERT_DIR", str(folder))
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent.pem"))
    box = sandbox(network=[tls.host], secrets=secrets("api.test"))
    assert inside(box, CALL, f"{tls.url}/hello") == "hello\n"


def test_each_host_gets_only_its_own_secret(sandbox, tls):
    other = f"127.0.0.1:{tls.port}"
    box = sandbox(secrets=secrets(tls.host) | {"TWO": hutch.Secret("second-value", other)})
    code = "get(sys.argv[1], A=os.environ['KEY'], B=os.environ['TWO'])"
    inside(box, code, f"https://{other}/echo")
    assert [tls.seen[-1].headers[name] for name in "AB"] == [placeholder(box), "second-value"]


def test_the_path_and_the_body_keep_the_placeholder(box, tls):
    bodies = []
    key = placeholder(box)
    tls.routes[f"/{key}"] = lambda h: (bodies.append(h.rfile.read(len(key))), h.reply(b""))
    inside(box, f"urllib.request.urlopen('{tls.url}/{key}', b'{key}')")
    assert bodies == [key.encode()]


def test_a_server_that_cannot_be_verified_gets_nothing(sandbox, site, tls):
    with running(WebServer(site, trustme.CA())) as impostor:
        box = sandbox(secrets=secrets(impostor.host))
        assert "certificate is not trusted" in inside(box, CALL, f"{impostor.url}/echo")
    assert impostor.seen == []


def test_a_certificate_for_another_name_gets_nothing(sandbox, tls):
    context = tls.socket.context
    AUTHORITY.issue_cert("other.test").configure_cert(context)
    assert "mismatch" in inside(sandbox(secrets=secrets(tls.host)), CALL, f"{tls.url}/echo")
    assert tls.seen == []


@pytest.mark.parametrize(
    ("target", "more", "reason"),
    [
        ("/echo", {"Host": "other.test"}, "Host header"),
        ("https://other.test/echo", {"Host": "localhost"}, "must name a path"),
        ("/echo", {"Upgrade": "websocket"}, "WebSocket"),
    ],
)
def test_a_request_that_could_leak_it_is_denied(box, tls, events, target, more, reason):
    code = f"""
client = http.client.HTTPSConnection(*PROXY)
client.set_tunnel("localhost", {tls.port})
client.request("GET", {target!r}, headers={{"A": os.environ["KEY"], **{more}}})
print(client.getresponse().status)
"""
    assert inside(box, code) == "403\n"
    assert tls.seen == []
    assert any(reason in e.reason for e in events if e.kind == "network.denied")


def test_basic_authentication_is_filled_and_its_echo_undone(box, tls):
    token = base64.b64encode(f"me:{placeholder(box)}".encode()).decode()
    echoed = inside(box, f"print(get('{tls.url}/echo', Authorization='Basic {token}'))")
    assert base64.b64decode(authorization(tls).split()[1]).decode() == f"me:{VALUE}"
    assert json.loads(echoed)["Authorization"] == f"Basic {token}"


def test_every_part_of_a_reply_is_scrubbed(box, tls):
    text = f"<{VALUE}>".encode()

    def in_crumbs(body, head=""):
        crumbs = b"".join(b"1\r\n%c\r\n" % byte for byte in body)
        start = f"HTTP/1.1 200 {VALUE}\r\nTransfer-Encoding: chunked\r\nX: {VALUE}\r\n{head}\r\n"
        return lambda h: h.wfile.write(start.encode() + crumbs + b"0\r\nY: %s\r\n\r\n" % text)

    tls.routes = {
        "/plain": in_crumbs(text),
        "/gzip": in_crumbs(gzip.compress(text), "Content-Encoding: GZip\r\n"),
        "/deflate": in_crumbs(zlib.compress(text), "Content-Encoding: deflate\r\n"),
        "/br": in_crumbs(text, "Content-Encoding: br\r\n"),
        "/broken": lambda h: h.wfile.write(b"nonsense " + text + b"\r\n\r\n"),
    }
    code = r"""
for path in sys.argv[2:]:
    context = ssl.create_default_context()
    sock = context.wrap_socket(tunnel(sys.argv[1]), server_hostname="localhost")
    sock.sendall(f"GET {path} HTTP/1.0\r\nRange: bytes=0-3\r\nAccept-Encoding: br\r\n\r\n".encode())
    print(read_all(sock))
"""
    replies = inside(box, code, tls.host, *tls.routes).splitlines()
    key = placeholder(box)
    for reply in replies[:3]:
        assert reply.endswith(f"\\n<{key}>'") and reply.count(key) == 3
        assert "Encoding" not in reply
    assert ["HTTP/1.1 502" in reply for reply in replies[3:]] == [True, True]
    assert VALUE not in str(replies)
    assert {(h.headers["Range"], h.headers["Accept-Encoding"]) for h in tls.seen} == {
        (None, "identity")
    }


def test_a_streamed_reply_arrives_line_by_line(box, tls):
    heard = threading.Event()

    def stream(handler):
        handler.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\ndata: 1\n")
        heard.wait(60)

    tls.routes["/events"] = stream
    try:
        code = f"print(urllib.request.urlopen('{tls.url}/events').read1())"
        assert inside(box, code) == "b'data: 1\\n'\n"
    finally:
        heard.set()


def test_a_reply_to_head_does_not_give_away_a_length(box, tls):
    request = f"urllib.request.Request('{tls.url}/', method='HEAD')"
    code = f"print(urllib.request.urlopen({request}).headers['Content-Length'])"
    assert inside(box, code) == "None\n"


def test_a_pools_next_user_has_a_new_placeholder_and_authority(native, tls):
    seen = set()
    with hutch.Pool(size=1, backend="native", secrets=secrets(tls.host)) as pool:
        for _ in range(2):
            with pool.sandbox() as box:
                assert placeholder(box) in inside(box, CALL, f"{tls.url}/echo")
                seen |= {placeholder(box), box.exec("cat $SSL_CERT_FILE").stdout}
    assert len(seen) == 4
    assert [h.headers["Authorization"] for h in tls.seen] == [f"Bearer {VALUE}"] * 2


def test_the_command_line_takes_a_secret_from_its_environment(native, tls, monkeypatch):
    monkeypatch.setenv("KEY", f"{VALUE}\r\n")
    flags = ["--secret", f"KEY@{tls.host}", "-c", PRELUDE + CALL.replace("sys.argv[1]", "URL")]
    flags[-1] = f"URL = '{tls.url}/echo'\n{flags[-1]}"
    printed = subprocess.check_output([sys.executable, "-m", "hutch", "run", *flags], text=True)
    assert "Bearer hutch-secret-" in printed
    assert authorization(tls) == f"Bearer {VALUE}"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: hutch.Secret(None, ["a.test"]), "must be text"),
        (lambda: hutch.Secret(" \n", ["a.test"]), "is empty"),
        (lambda: hutch.Secret(f"{VALUE}\r\nX: 1", ["a.test"]), "one line"),
        (lambda: hutch.Secret(VALUE, []), "one or more hosts"),
        (lambda: hutch.Secret("a.test", VALUE), "one or more hosts"),
        (lambda: hutch.Sandbox(secrets={"KEY": VALUE}), "must be hutch.Secret"),
        (lambda: hutch.Sandbox(secrets={VALUE: "KEY"}), "variable's name"),
        (lambda: hutch.Sandbox(secrets=secrets("a.test"), env={"KEY": VALUE}), "in both"),
        (lambda: hutch.Sandbox(secrets=secrets("a.test"), network=False), "leave network= out"),
        (lambda: hutch.Sandbox(secrets=secrets("a.test"), network="host"), "leave network= out"),
    ],
)
def test_a_mistake_is_named_without_the_value(mistake, message):
    with pytest.raises(hutch.PolicyError, match=message) as caught:
        mistake()
    assert VALUE not in f"{caught.value} {caught.value.__context__}"


def test_a_secret_does_not_widen_a_given_list(sandbox, tls, web):
    box = sandbox(network=[web.host], secrets=secrets(tls.host))
    assert "403 hutch denied" in inside(box, CALL, f"{tls.url}/echo")
    assert tls.connections == 0


def test_an_indexs_login_is_for_downloads_only():
    vault = Vault({"KEY": hutch.Secret("me:pw", "a.test")}, for_index=True)
    token = base64.b64encode(f":{vault.placeholders['KEY']}".encode())
    headers, target = [(b"Authorization", b"Basic " + token)], Target("a.test", 443)
    assert vault.fill(b"GET", headers, target).headers == [(b"Authorization", b"Basic bWU6cHc=")]
    with pytest.raises(Denied, match="downloads only"):
        vault.fill(b"PUT", headers, target)
