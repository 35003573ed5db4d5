"""Real sandboxes that talk to the tests' own servers through the proxy."""

import base64
import hashlib
import os
import socket
import ssl
import subprocess
import sys
import threading
from urllib.parse import quote

import pytest
from support_network import AUTHORITY, PRELUDE, inside, read_head, relay, tcp_server

import hutch
from hutch._egress import connector, forward, proxy, rules


def decisions(events):
    return [(e.kind, e.host, e.port) for e in events if e.kind.startswith("network.")]


def echo(sock):
    while data := sock.recv(65536):
        sock.sendall(data)


def test_a_denied_name_is_reported_and_never_resolved(sandbox, tls, events, queries):
    box = sandbox(network=[tls.host])
    assert inside(box, f"print(get('{tls.url}/hello'))") == "hello\n"
    refusal = inside(box, f"print(get('https://Other.test.:{tls.port}/hello'))")
    assert f"403 hutch denied other.test:{tls.port}: it is not on the allow-list" in refusal
    assert queries == []
    assert decisions(events) == [
        ("network.allowed", "localhost", tls.port),
        ("network.denied", "other.test", tls.port),
    ]


@pytest.mark.parametrize("any_public", [True, False])
def test_a_name_that_leads_to_a_private_address_is_denied(sandbox, web, any_public):
    box = sandbox(network=any_public or [f"api.test:{web.port}"])
    assert "private address" in inside(box, f"print(get('http://api.test:{web.port}/hello'))")
    for host in ("localhost", "127.0.0.1", "[::ffff:127.0.0.1]"):
        request = f"CONNECT {host}:{web.port} HTTP/1.1\r\nHost: x\r\n\r\n"
        assert inside(box, f"print(say({request!r}))").startswith("HTTP/1.1 403 ")
    assert web.connections == 0


def test_any_public_host_is_never_this_machine(sandbox, web, monkeypatch):
    monkeypatch.setattr(rules, "is_public", lambda _: True)  # as if the loopback were public
    assert "403" in inside(sandbox(network=True), f"print(get('http://api.test:{web.port}/hello'))")
    assert web.connections == 0


def test_a_name_is_resolved_once(sandbox, tls, queries):
    box = sandbox(network=[f"*.test:{tls.port}", f"127.0.0.1:{tls.port}"])
    assert inside(box, f"print(get('https://api.test:{tls.port}/hello'))") == "hello\n"
    assert queries == ["api.test"]
    failure = inside(box, f"print(get('https://absent.test:{tls.port}/'))")
    assert f"502 hutch could not reach absent.test:{tls.port}: its name does not resolve" in failure


@pytest.mark.parametrize(
    ("name", "disguise", "allowed"),
    [
        ("localhost", "hello", True),
        ("localhost", "in_fragments(hello)", True),
        ("other.test", "hello", False),
        ("other.test", "in_fragments(hello)", False),
        ("other.test", r"b'\x15\x03\x01\x00\x02\x01\x5a' + hello", False),
        (None, "hello", False),
    ],
)
def test_the_tls_server_name_must_be_the_target(sandbox, events, name, disguise, allowed):
    received = []

    def answer(sock):
        received.append(sock.recv(1))
        sock.sendall(b"!")
        echo(sock)

    code = f"""
context, sent = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.MemoryBIO()
context.check_hostname = False
try:
    context.wrap_bio(ssl.MemoryBIO(), sent, server_hostname={name!r}).do_handshake()
except ssl.SSLWantReadError:
    hello = sent.read()
def in_fragments(record):
    pieces = [record[at : at + 50] for at in range(5, len(record), 50)]
    return b"".join(record[:3] + len(piece).to_bytes(2) + piece for piece in pieces)
sock = tunnel(sys.argv[1])
sock.sendall({disguise})
print(sock.recv(1))
"""
    with tcp_server(answer) as port:
        first = inside(sandbox(network=[f"localhost:{port}"]), code, f"localhost:{port}")
    assert first == ("b'!'\n" if allowed else "b'\\x15'\n")
    assert any(received) == allowed
    assert (decisions(events)[-1][0] == "network.allowed") == allowed


def test_socks_carries_any_protocol_with_half_close(sandbox, events):
    def greet_and_digest(sock):
        sock.sendall(b"ready")
        sock.sendall(hashlib.file_digest(sock.makefile("rb"), "md5").hexdigest().encode())

    code = r"""
def ask(command, address, port):
    sock = socket.create_connection(PROXY)
    sock.sendall(b"\5\1\0" + bytes([5, command, 0]) + address + port.to_bytes(2))
    return sock, sock.recv(12, socket.MSG_WAITALL)[3]
port = int(sys.argv[1])
sock, status = ask(1, b"\3\x09localhost", port)
print(status, sock.recv(5))
sock.sendall(bytes(5_000_000))
sock.shutdown(socket.SHUT_WR)
print(read_all(sock).decode())
print(ask(1, b"\1\x7f\0\0\1", port)[1], ask(3, b"\3\x09localhost", port)[1])
"""
    with tcp_server(greet_and_digest) as port:
        printed = inside(sandbox(network=[f"localhost:{port}"]), code, port)
    assert printed == f"0 b'ready'\n{hashlib.md5(bytes(5_000_000)).hexdigest()}\n2 7\n"
    assert decisions(events)[-1] == ("network.denied", "127.0.0.1", port)


def test_each_request_on_a_connection_is_decided(sandbox, web, site):
    (site / "big").write_bytes(os.urandom(3_000_000))
    web.routes["/up"] = lambda h: h.reply(h.rfile.read(int(h.headers["Content-Length"]))[-3:])
    code = """
client = http.client.HTTPConnection(*PROXY)
def ask(method, url, body=None, **headers):
    client.request(method, url, body, headers)
    reply = client.getresponse()
    print(reply.status, len(reply.read()) if reply.status == 200 else "")
ask("GET", sys.argv[1] + "/big")
ask("HEAD", sys.argv[1] + "/big")
ask("POST", sys.argv[1] + "/up", bytes(3_000_000), Expect="100-continue")
ask("POST", sys.argv[1].replace("localhost", "other.test") + "/up", bytes(3_000_000))
ask("GET", sys.argv[1] + "/hello", Host="other.test")
"""
    printed = inside(sandbox(network=[web.host]), code, web.url)
    assert printed.split("\n") == ["200 3000000", "200 0", "200 3", "403 ", "403 ", ""]
    assert (web.connections, len(web.seen)) == (1, 2)


def test_a_websocket_upgrade_is_carried(sandbox):
    def upgrade(sock):
        assert "Upgrade: websocket" in read_head(sock)
        sock.sendall(b"HTTP/1.1 101 OK\r\nUpgrade: websocket\r\nConnection: Upgrade\r\n\r\nfirst ")
        echo(sock)

    code = r"""
sock, host = socket.create_connection(PROXY), sys.argv[1]
sock.sendall(f"GET http://{host}/ HTTP/1.1\r\nHost: {host}\r\nUpgrade: websocket\r\n\r\n".encode())
start = sock.recv(12)
sock.sendall(b"second")
sock.shutdown(socket.SHUT_WR)
print(start, read_all(sock)[-12:])
"""
    with tcp_server(upgrade) as port:
        printed = inside(sandbox(network=[f"localhost:{port}"]), code, f"localhost:{port}")
    assert printed == "b'HTTP/1.1 101' b'first second'\n"


def test_nonsense_is_refused_and_the_proxy_goes_on(sandbox, web, caplog):
    code = r"""
print(say("hello\r\n\r\n")[:12])
print(say("GET / HTTP/1.1\r\nHost: x\r\nA: " + "a" * 2**20)[:12])
print(say("CONNECT localhost HTTP/1.1\r\nHost: x\r\n\r\n")[:12])
print(get(f"http://{sys.argv[1]}/hello"))
"""
    caplog.set_level("DEBUG")
    printed = inside(sandbox(network=[web.host], on_event=None), code, web.host)
    assert printed == "HTTP/1.1 400\nHTTP/1.1 431\nHTTP/1.1 400\nhello\n"
    assert [r.message for r in caplog.records if "Error" in r.message or r.levelno > 20] == []


def test_connections_are_bounded_and_silent_ones_are_dropped(sandbox, web, monkeypatch):
    monkeypatch.setattr(proxy, "REQUEST_HEAD_TIMEOUT", 1)
    code = """
import time
start = time.monotonic()
silent = [socket.create_connection(PROXY) for _ in range(256)]
print(get(sys.argv[1]), time.monotonic() - start >= 1, read_all(silent[0]))
"""
    assert inside(sandbox(network=[web.host]), code, f"{web.url}/hello") == "hello True b''\n"


def test_the_code_cannot_use_up_the_callers_descriptors(native, web):
    hog = """
held = [socket.create_connection(PROXY) for _ in range(200)]
print(held[-1].recv(12), flush=True)
input()
"""
    caller = f"""
import hutch, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (160, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
with hutch.Sandbox(backend="native", network=["{web.host}"]) as box:
    hog = box.spawn(["python", "-c", {PRELUDE + hog!r}])
    print(hog.read(timeout=30))
    files = [open("/dev/null") for _ in range(20)]
    print(box.exec("echo alive").stdout)
"""
    printed = subprocess.check_output([sys.executable, "-c", caller], text=True)
    assert "HTTP/1.1 503" in printed and "alive" in printed


def test_a_client_that_closes_its_half_is_answered_or_given_up(sandbox, web, monkeypatch):
    code = r"""
sock = socket.create_connection(PROXY)
sock.sendall(f"GET {sys.argv[1]} HTTP/1.0\r\n\r\n".encode())
sock.shutdown(socket.SHUT_WR)
print(read_all(sock)[-5:])
"""
    box = sandbox(network=[web.host])
    assert inside(box, code, f"{web.url}/hello") == "b'hello'\n"
    web.routes["/silent"] = lambda handler: handler.rfile.read()
    monkeypatch.setattr(forward, "HALF_CLOSE_IDLE_TIMEOUT", 0.05)
    assert inside(box, code, f"{web.url}/silent") == "b''\n"


@pytest.mark.parametrize("host", ["api.test", "other.test"])
def test_a_tunnel_to_a_web_port_carries_only_what_can_be_checked(sandbox, web, monkeypatch, host):
    connect = connector._connect  # no test may listen on ports 80 and 443
    monkeypatch.setattr(connector, "_connect", lambda at, _, held: connect(at, web.port, held))
    code = r"""
for port in (80, 443):
    sock = tunnel(f"api.test:{port}")
    sock.sendall(f"GET /hello HTTP/1.0\r\nHost: {sys.argv[1]}\r\n\r\n".encode())
    print(read_all(sock)[9:12])
"""
    printed = inside(sandbox(network=["api.test", "127.0.0.1"]), code, host)
    assert printed == ("b'200'\nb''\n" if host == "api.test" else "b'403'\nb''\n")
    assert len(web.seen) == (host == "api.test")


def test_a_client_that_does_not_read_holds_the_server_up_until_the_sandbox_ends(sandbox):
    sent, stalled, ended = [], threading.Event(), threading.Event()

    def flood(sock):
        sock.settimeout(0.5)
        while sum(sent) < 2**28:
            try:
                sent.append(sock.send(bytes(2**20)))
            except TimeoutError:
                if sent:
                    stalled.set()
            except OSError:
                return ended.set()
        return None

    with tcp_server(flood) as port:
        box = sandbox(network=[f"localhost:{port}"])
        box.spawn(["python", "-c", f"{PRELUDE}s = tunnel('localhost:{port}'); input()"])
        assert stalled.wait(30)
        box.close()
        assert ended.wait(30)
    assert sum(sent) < 2**26


@pytest.mark.parametrize("names_loopback", [True, False])
def test_the_code_still_reaches_its_own_servers(sandbox, web, events, names_loopback):
    code = """
import http.server, threading
open("own", "w").write("mine")
server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
threading.Thread(target=server.serve_forever, daemon=True).start()
print(get(f"http://localhost:{server.server_port}/own"))
"""
    assert inside(sandbox(network=[web.host if names_loopback else "api.test"]), code) == "mine\n"
    assert decisions(events) == []


def test_shells_and_interpreters_use_the_proxy(sandbox, web):
    box = sandbox(network=[web.host], files={"a.py": f"{PRELUDE}print(get('{web.url}/hello'))"})
    assert box.exec("python a.py").stdout == "hello\n"
    assert box.shell().run("python a.py").stdout == "hello\n"
    assert box.interpreter().run("import a").stdout == "hello\n"
    assert [entry.path for entry in box.files.list() if entry.type == "file"] == ["a.py"]


def test_the_command_line_and_policy_files_take_a_list(native, web, tmp_path):
    (tmp_path / "p.toml").write_text(f'\ufeffnetwork = [" {web.host.upper()}"]\r\n')
    code = f"{PRELUDE}print(get('{web.url}/hello'))"
    for flags in (["--network", f"a.test,{web.host}"], ["--policy", tmp_path / "p.toml"]):
        command = [sys.executable, "-m", "hutch", "run", *flags, "-c", code]
        assert subprocess.check_output(command, text=True) == "hello\n"


@pytest.mark.parametrize("network", [True, ["api.test"]])
@pytest.mark.parametrize("backend", ["landlock", "firejail", "host"])
def test_backends_with_no_network_of_their_own_refuse(backend, network):
    try:
        hutch.run("", backend=backend)
    except hutch.BackendUnavailableError as error:
        pytest.skip(str(error))
    with pytest.raises(hutch.PolicyError, match="cannot provide network="):
        hutch.run("", backend=backend, network=network)


def test_seatbelt_refuses():
    from hutch._backends.seatbelt.backend import unsupported_on_macos
    from hutch._model.operations import Spec

    assert "network" in unsupported_on_macos(Spec(hutch.Policy(network=True)))
    assert "network" not in unsupported_on_macos(Spec(hutch.Policy()))


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_the_callers_own_proxy_is_used(sandbox, tls, web, monkeypatch, scheme):
    heads, context = [], ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    AUTHORITY.issue_cert("127.0.0.1").configure_cert(context)

    def upstream(sock):
        heads.append(head := read_head(sock))
        if head.startswith("CONNECT api.test"):
            sock.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            relay(sock, tls.port)
        else:  # an error page that quotes the request, in a link too, as Squid's does
            page = head + quote(head, "")
            sock.sendall(f"HTTP/1.1 407 No\r\nContent-Length: {len(page)}\r\n\r\n{page}".encode())

    def serve(sock):
        with context.wrap_socket(sock, server_side=True) if scheme == "https" else sock as ours:
            upstream(ours)

    monkeypatch.setattr(socket, "getaddrinfo", no_names(socket.getaddrinfo))
    with tcp_server(serve) as port:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:p%40ss@127.0.0.1:{port}")
        monkeypatch.setenv("NO_PROXY", "localhost")
        box = sandbox(network=[f"*.test:{tls.port}", web.host])
        assert inside(box, f"print(get('https://api.test:{tls.port}/hello'))") == "hello\n"
        refused = inside(box, f"print(get('https://other.test:{tls.port}/'))")
        url = f"http://other.test:{tls.port}/x"
        quoted = inside(box, f"print(get('{url}', Range='bytes=0-3'), os.environ)")
        assert inside(box, f"print(get('{web.url}/hello'))") == "hello\n"
        assert "403" in inside(box, f"print(get('https://api.test:{web.port}/'))")
    token = base64.b64encode(b"me:p@ss").decode()
    assert len(heads) == 3 and all(f"Proxy-Authorization: Basic {token}" in h for h in heads)
    assert "the upstream proxy answered 407" in refused
    assert f"GET http://other.test:{tls.port}/x HTTP/1.1" in quoted
    assert token.rstrip("=") not in quoted and "p%40ss" not in quoted
    assert "Range" not in heads[-1]


def test_the_callers_proxy_gets_the_checked_address_of_a_name_that_the_code_chose(
    sandbox, monkeypatch
):
    heads = []
    monkeypatch.setattr(rules, "is_public", lambda _: True)
    monkeypatch.setattr(connector, "is_own", lambda _: False)
    with tcp_server(lambda sock: heads.append(read_head(sock))) as port:
        monkeypatch.setenv("ALL_PROXY", f"127.0.0.1:{port}")
        inside(sandbox(network=True), f"get('http://api.test:{port}'), get('http://absent.test')")
    assert [head.split("\r\n")[0] for head in heads] == [f"CONNECT 127.0.0.1:{port} HTTP/1.1"]


def no_names(resolve):
    """As behind a company's proxy, where only that can resolve outside names."""
    return lambda host, *args, **kw: resolve(host if host == "127.0.0.1" else "", *args, **kw)


def test_the_callers_own_socks_proxy_is_used(sandbox, tls, monkeypatch):
    heard = []

    def upstream(sock):
        for answer in (b"\5\2", b"\1\0", b"\5\0\0\1" + bytes(6)):
            heard.append(sock.recv(99))
            sock.sendall(answer)
        relay(sock, tls.port)

    monkeypatch.setattr(socket, "getaddrinfo", no_names(socket.getaddrinfo))
    with tcp_server(upstream) as port:
        monkeypatch.setenv("https_proxy", f"socks5://me:pw@127.0.0.1:{port}")
        box = sandbox(network=[f"api.test:{tls.port}"])
        assert inside(box, f"print(get('https://api.test:{tls.port}/hello'))") == "hello\n"
    assert heard == [b"\5\2\0\2", b"\1\2me\2pw", b"\5\1\0\3\x08api.test" + tls.port.to_bytes(2)]


def test_a_proxy_setting_that_cannot_be_used_is_an_error(sandbox, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks4://me:hunter2@127.0.0.1:1")
    with pytest.raises(hutch.PolicyError, match="HTTPS_PROXY does not name a proxy") as caught:
        sandbox(network=True).start()
    assert "hunter2" not in str(caught.value)
