"""`expose`, and the streams under it and under the proxy."""

import asyncio
import contextlib
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from urllib.parse import urlsplit

import psutil
import pytest
from websockets.sync.client import connect as connect_websocket

import hutch
from hutch._client import streams
from hutch._launch.forked.forked_guest import ForkedLaunch
from hutch._os import socket_owner
from hutch._runtime.sync_bridge import wait_for
from hutch.testing._expect import WAIT_TIMEOUT, eventually

pytestmark = pytest.mark.usefixtures("native")

PAGES = ["python", "-m", "http.server", "8000"]


def fetch(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
        return page.read()


def dial(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), WAIT_TIMEOUT)


@pytest.fixture
def box():
    with hutch.Sandbox(backend="native", files={"page": "hello"}) as box:
        yield box


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", "::1"])
def test_page_is_served_from_whichever_loopback_address_it_binds(box, address):
    if ":" in address and not box.run("import socket; socket.socket(10).bind(('::1', 0))").ok:
        pytest.skip("this kernel has no IPv6")
    box.spawn([*PAGES, "--bind", address])
    url = box.expose(8000)
    assert fetch(f"{url}/page") == b"hello"
    assert box.expose(8000) == url


def test_websocket_talks_both_ways(box):
    server = """
from websockets.sync.server import serve
def shout(peer):
    peer.send("welcome")
    for message in peer:
        peer.send(message.upper())
serve(shout, "localhost", 8000).serve_forever()
"""
    box.spawn(["python", "-c", server])
    with connect_websocket(box.expose(8000).replace("http", "ws"), proxy=None) as peer:
        assert peer.recv(WAIT_TIMEOUT) == "welcome"
        for message in ("a", "b" * 500_000):
            peer.send(message)
            assert peer.recv(WAIT_TIMEOUT) == message.upper()


VISIT = """
import socket, sys
try:
    with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as sock:
        sock.sendall(b"GET /page?visitor HTTP/1.0\\r\\n\\r\\n")
        print(sock.makefile("rb").read()[-5:].decode())
except ConnectionError:
    print()
"""


def test_another_user_gets_nothing_in_or_out_unless_private_is_off(box, ordinary_user):
    server = box.spawn(PAGES)
    private, shared = box.expose(8000), box.expose(8000, private=False)
    assert ordinary_user.run("-c", VISIT, str(urlsplit(private).port)).stdout == "\n"
    assert fetch(f"{private}/page?owner") == b"hello"
    log = ""
    while "owner" not in log:
        log += server.read(WAIT_TIMEOUT)
    assert "visitor" not in log
    assert ordinary_user.run("-c", VISIT, str(urlsplit(shared).port)).stdout == "hello\n"


def test_ordinary_user_reaches_their_own_port(ordinary_user):
    code = f"""
import hutch, urllib.request
with hutch.Sandbox(backend="native", files={{"page": "hello"}}) as box:
    box.spawn({PAGES})
    print(urllib.request.urlopen(box.expose(8000) + "/page").read().decode())
"""
    done = ordinary_user.run("-c", code)
    assert done.stdout == "hello\n", done.stderr


def test_peer_that_has_already_closed_is_nobodys():
    """The kernel calls such a socket root's, and root may be the caller."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        client = socket.create_connection(server.getsockname())
        accepted, peer = server.accept()
        with accepted:
            assert socket_owner.owner_of(peer, server.getsockname()) == os.geteuid()
            client.close()
            assert socket_owner.owner_of(peer, server.getsockname()) is None
        assert (
            socket_owner.owner_of(server.getsockname(), peer) is None
        )  # only a listener is left there


def test_system_that_cannot_tell_users_apart_is_refused(box, monkeypatch):
    box.spawn(PAGES)
    monkeypatch.delattr(socket, "AF_NETLINK")
    with pytest.raises(hutch.PolicyError, match="private=False"):
        box.expose(8000)
    assert fetch(box.expose(8000, private=False) + "/page") == b"hello"


@pytest.mark.parametrize("backend", ["landlock", "host", "native"])
def test_hosts_own_loopback_is_never_taken_for_the_sandboxs(backend, request):
    if backend == "landlock":
        request.getfixturevalue("landlock")
    network = "host" if backend == "native" else None
    with (
        socket.create_server(("127.0.0.1", 0)) as hosts_own,
        hutch.Sandbox(backend=backend, network=network) as box,
    ):
        with pytest.raises(hutch.PolicyError, match="network='host'"):
            box.expose(hosts_own.getsockname()[1])
        with pytest.raises(hutch.PolicyError, match="no loopback of its own"):
            listen(box, None)


@pytest.mark.parametrize("port", [0, 65536, "80", True, 80.0, None])
def test_bad_port_is_refused_before_anything_starts(port):
    box = hutch.Sandbox()
    with pytest.raises(hutch.PolicyError, match="1 to 65535"):
        box.expose(port)
    assert box.backend is None


def test_waiting_ends_with_the_timeout_or_the_sandbox(box):
    with pytest.raises(TimeoutError, match=r"port 8000 within 0\.05 s"):
        box.expose(8000, timeout=0.05)
    threading.Timer(0.1, box.close).start()
    with pytest.raises(hutch.SandboxClosedError):
        box.expose(8000, timeout=hutch.UNLIMITED)


def test_url_outlives_a_restart_of_the_server(box):
    server = box.spawn(PAGES)
    url = box.expose(8000)
    server.kill()
    server.wait()
    with pytest.raises(OSError):
        fetch(f"{url}/page")
    box.spawn(PAGES)
    assert box.expose(8000) == url
    assert fetch(f"{url}/page") == b"hello"


def test_next_user_of_a_pooled_sandbox_is_out_of_the_last_ones_reach():
    with hutch.Pool(1, reuse=True, backend="native") as pool:
        with pool.sandbox() as box:
            box.spawn(PAGES)
            held = dial(url := box.expose(8000))
        with held, contextlib.suppress(ConnectionResetError):
            assert held.recv(1) == b""
        with pytest.raises(ConnectionRefusedError):
            dial(url)
        assert pool.stats().reused == 1


def test_client_that_does_not_read_holds_up_only_its_own_connection(box):
    flood = """
import socket, threading
def pour(sock):
    with sock, open("poured", "ab", 0) as tally:
        if sock.recv(1):
            for _ in range(512):
                sock.sendall(bytes(2**20))
                tally.write(b".")
server = socket.create_server(("127.0.0.1", 8000))
while True:
    threading.Thread(target=pour, args=server.accept()[:1]).start()
"""
    box.spawn(["python", "-c", flood])
    url = box.expose(8000)
    with dial(url) as stalled, dial(url) as reading:
        stalled.send(b"!")
        reading.send(b"!")
        with reading.makefile("rb") as poured:
            assert len(poured.read(32 * 2**20)) == 32 * 2**20
        assert box.exec("sleep 0.2").ok
        assert box.files.stat("poured").size < 128  # MiB, of the 1,024 on offer


def test_connections_leave_no_descriptor_behind(box):
    box.spawn(PAGES)
    url = box.expose(8000)
    # Only root may count a guest's.
    guests = psutil.Process().children(recursive=True) if os.geteuid() == 0 else []
    fetch(f"{url}/page")

    def descriptors():
        count = psutil.Process().num_fds()
        for guest in guests:
            with contextlib.suppress(psutil.Error):
                count += guest.num_fds()
        return count

    before = descriptors()
    for _ in range(40):
        assert fetch(f"{url}/page") == b"hello"
        dial(url).close()
    eventually(lambda: descriptors() <= before + 10, "descriptors were left open")


def test_async_sandbox_exposes_and_forks():
    async def main():
        async with hutch.AsyncSandbox(backend="native", files={"page": "hello"}) as box:
            copy = await box.fork()
        async with copy:
            await copy.spawn(PAGES)
            return await asyncio.to_thread(fetch, await copy.expose(8000) + "/page")

    assert asyncio.run(main()) == b"hello"


def test_forked_child_does_not_keep_the_port_open():
    code = f"""
import hutch, os, socket
box = hutch.Sandbox(backend="native")
box.spawn({PAGES})
port = int(box.expose(8000).rpartition(":")[2])
(ready, said), (wait, done) = os.pipe(), os.pipe()
if os.fork() == 0:
    os.close(done), os.close(said), os.read(wait, 1), os._exit(0)
os.close(said), os.read(ready, 1)
box.close()
print(socket.socket().connect_ex(("127.0.0.1", port)) != 0)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stderr


def listen(box, serve):
    async def opening():
        async with box._core.use() as connection:
            return await connection.listen(serve)

    return wait_for(opening())


@pytest.fixture(params=["lent", "relayed"])
def listening_box(request, monkeypatch):
    """The second does without descriptors, as a container or a virtual machine must."""
    with hutch.Sandbox(backend="native") as box:
        monkeypatch.setattr(ForkedLaunch, "passes_descriptors", request.param == "lent")
        yield box


def test_listener_gets_a_half_close_and_its_last_bytes_arrive(listening_box):
    async def reverse(sock):
        reader, writer = await asyncio.open_connection(sock=sock)
        writer.write((await reader.read())[::-1])
        writer.close()
        await writer.wait_closed()

    result = listening_box.run(f"""
import os, socket
for size in (0, 1, 5 * 2**20):
    with socket.create_connection(("127.0.0.1", {listen(listening_box, reverse).port})) as sock:
        sock.sendall(question := os.urandom(size))
        sock.shutdown(socket.SHUT_WR)
        print(sock.makefile("rb").read() == question[::-1])
""")
    assert result.stdout == "True\n" * 3, result.stderr


def test_listener_serves_a_bounded_number_at_once_and_all_in_the_end(listening_box, monkeypatch):
    monkeypatch.setattr(streams, "MOST_AT_ONCE", 4)
    serving, counts = set(), []

    async def greet(sock):
        with sock:
            serving.add(sock)
            counts.append(len(serving))
            await asyncio.sleep(0.05 if len(counts) <= 4 else 0)
            while len(counts) < 4:
                await asyncio.sleep(0.01)
            serving.remove(sock)
            sock.send(b"!")

    result = listening_box.run(f"""
import socket
address = "127.0.0.1", {listen(listening_box, greet).port}
print(b"".join(sock.recv(1) for sock in [socket.create_connection(address) for _ in range(30)]))
""")
    assert result.stdout == f"{b'!' * 30}\n", result.stderr
    assert max(counts) == 4


def test_listeners_handlers_end_with_the_sandbox(listening_box):
    begun, ended = threading.Event(), threading.Event()

    async def linger(sock):
        with sock:
            begun.set()
            try:
                await asyncio.Future()
            finally:
                ended.set()

    listening_box.exec(f"echo > /dev/tcp/127.0.0.1/{listen(listening_box, linger).port}").check()
    assert begun.wait(WAIT_TIMEOUT)
    listening_box.close()
    assert ended.wait(WAIT_TIMEOUT)
