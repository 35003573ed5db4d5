"""Clients that are silent, stall, read nothing or send what is costly take nothing from others."""

import asyncio
import http.client
import io
import json
import resource
import select
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from support_serve import TOKEN, new_sleep, serving, wait_until
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import hutch
from hutch._server import pacing
from hutch._server.traffic import Traffic, Transfer
from hutch._wire import framing

JSON = {"Content-Type": "application/json"}
MAX_BODY = 2**18
NOISY = {"code": "for fd in 1, 2: open(fd, 'wb').write(bytes(2**20))"}  # 12 MiB of JSON
BRIEF = {
    "connections._FIRST_HEADERS_TIMEOUT": 2,
    "connections._KEEP_ALIVE": 2,
    "pacing._BODY_TIMEOUT": 2,
}
LITTLE_ROOM = {"traffic._UNREAD_REPLIES": 2**23, "connections._LINK_STALL": 2}


def head(path, length=0, method="POST"):
    return (
        f"{method} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
        f"Content-Length: {length}\r\n\r\n"
    ).encode()


def request(path, body):
    return head(path, len(content := json.dumps(body).encode())) + content


def reply_on(sock):
    reply = http.client.HTTPResponse(sock)
    reply.begin()
    return reply.status, reply.read()


def drip_until_answered(sock):
    """A byte at a time, which never lets a timer for silence run out."""

    def is_answered():
        with suppress(ConnectionError):
            sock.sendall(b" ")
        return select.select([sock], [], [], 0)[0]

    wait_until(is_answered, 20)


def is_closed(sock):
    with suppress(ConnectionResetError):
        return sock.recv(1) == b""
    return True


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def impatient(native):
    with serving(constants=BRIEF) as server:
        server.http.headers["Connection"] = "close"
        yield server


@pytest.fixture(scope="module")
def server(native):
    with serving("--max-body", str(MAX_BODY), "--concurrency", "1") as server:
        yield server


def test_a_silent_connection_is_closed(impatient):
    with impatient.connect() as sock:
        assert is_closed(sock)


@pytest.mark.parametrize("after_a_request", [False, True])
def test_a_head_has_a_deadline(impatient, after_a_request):
    with impatient.connect() as sock:
        if after_a_request:
            sock.sendall(head("/health", method="GET"))
            assert reply_on(sock)[0] == 200
        sock.sendall(b"GET /health HTTP/1.1\r\nSlow: x")
        drip_until_answered(sock)
        assert is_closed(sock)


@pytest.mark.parametrize("method", ["POST", "PUT"])
def test_a_body_has_a_deadline_however_fast_it_began(impatient, method):
    box = impatient.http.post("/v1/sandboxes", json={}).json()["id"]
    path = "/v1/run" if method == "POST" else f"/v1/sandboxes/{box}/files/a"
    with impatient.connect(head(path, 2**23, method) + b" " * 2**22) as sock:
        drip_until_answered(sock)
        status, content = reply_on(sock)
        assert status == 408 and b"too slowly" in content


def test_the_servers_own_time_does_not_count_against_a_client(impatient):
    body = {"code": "sleep 3; echo done", "language": "sh"}
    with hutch.Sandbox(backend=impatient.remote) as box:
        assert impatient.http.post("/v1/run", json=body).json()["stdout"] == "done\n"
        assert box.exec("true").ok


@pytest.mark.parametrize("said", [b"", head("/v1/run", 100)], ids=["silent", "stalled"])
def test_connections_beyond_the_bound_do_not_shut_others_out(native, stack, said):
    constants = {"connections.MAX_CONNECTIONS": 20, "connections._FIRST_HEADERS_TIMEOUT": 900}
    constants |= {"pacing._BODY_TIMEOUT": 900}
    server = stack.enter_context(serving("--queue", "0", "--concurrency", "1", constants=constants))
    box = stack.enter_context(hutch.Sandbox(backend=server.remote))
    crowd = [stack.enter_context(server.connect(said)) for _ in range(30)]
    assert server.http.post("/v1/run", json={"code": ""}).json()["ok"]
    assert len(select.select(crowd, [], [], 0)[0]) >= 10
    assert box.exec("true").ok
    assert "which is its most" in server.log()


def test_a_full_server_keeps_no_connection_alive(native):
    flags = "--queue", "0", "--concurrency", "1"
    with serving(*flags, constants={"connections.MAX_CONNECTIONS": 2}) as server:
        assert "connection" not in server.http.get("/health").headers
        with server.connect():
            wait_until(lambda: server.http.get("/health").headers.get("connection") == "close")


def test_running_out_of_descriptors_is_logged_briefly_and_passes(native, stack):
    server = stack.enter_context(serving())
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (100, 100))
    for _ in range(120):
        stack.enter_context(server.connect())
    assert server.http.get("/health").status_code == 200
    assert "Too many open files" in server.log() and len(server.log()) < 1000


def test_strangers_cannot_flood_the_log(native):
    """A bad chunk after the answer makes uvicorn raise, and asyncio log the traceback."""
    chunked = b"POST /v1/run HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: chunked\r\n\r\n"
    with ExitStack() as stack:
        server = stack.enter_context(serving(token=TOKEN))
        for _ in range(100):
            with server.connect(chunked) as sock:
                assert reply_on(sock)[0] == 401
                sock.sendall(b"no chunk\r\n")
                assert is_closed(sock)
        assert server.log().count("Traceback") <= 20 and "left out" in server.log()
        server.log = str  # these tracebacks were asked for


def test_stalled_bodies_give_way(server, stack):
    almost = head("/v1/run", MAX_BODY) + b" " * (MAX_BODY - 1)
    stalled = [stack.enter_context(server.connect(almost)) for _ in range(17)]
    for code in ("", "#" * (MAX_BODY // 2)):
        assert server.http.post("/v1/run", json={"code": code}).json()["ok"]
    assert reply_on(select.select(stalled, [], [], 20)[0][0])[0] == 408


def test_a_busy_server_waits_for_room_until_a_stalled_body_has_given_way():
    async def scenario():
        traffic = Traffic(MAX_BODY)
        stalled, good = Transfer(traffic), Transfer(traffic)
        traffic.bodies.hold(stalled, MAX_BODY)
        stalled.start_waiting(lambda: None)
        supervising = asyncio.create_task(traffic.supervise())
        asyncio.get_running_loop().call_soon(time.sleep, 2)
        await pacing._make_room(good, MAX_BODY)
        supervising.cancel()
        assert stalled.closed and traffic.bodies.share(good) == MAX_BODY

    asyncio.run(scenario())


def test_a_stop_waits_for_a_body_that_is_coming_and_for_no_stalled_client(native, stack):
    server = stack.enter_context(serving("--grace", "900", constants={"pacing._BODY_TIMEOUT": 900}))
    server.http.post("/v1/sandboxes", json={"id": "a"})
    heads = head("/v1/run", 100), head("/v1/sandboxes/a/files/f", 100, "PUT")
    stalled = [stack.enter_context(server.connect(each)) for each in heads]
    stack.enter_context(server.connect())
    stack.enter_context(server.connect(request("/v1/run", NOISY))).recv(1, socket.MSG_PEEK)
    unsent = io.BytesIO(b" " * 2**24 + b'{"code": ""}')
    coming = stack.enter_context(server.connect(head("/v1/run", len(unsent.getvalue()))))
    coming.sendall(unsent.read(2**23))  # more than the kernel holds, so it has been let in
    server.process.send_signal(signal.SIGTERM)

    def are_answered():
        coming.sendall(unsent.read(2**12))
        return len(select.select(stalled, [], [], 0)[0]) == len(stalled)

    wait_until(are_answered, 20)
    assert [reply_on(each)[0] for each in stalled] == [408, 408]
    coming.sendall(unsent.read())
    assert reply_on(coming)[0] == 200
    assert server.process.wait(60) == 0


def test_bodies_that_wait_for_a_worker_share_a_bound_by_what_they_take_parsed(server, stack):
    stop, pool = threading.Event(), stack.enter_context(ThreadPoolExecutor())
    stack.callback(stop.set)
    pool.submit(hutch.run, new_sleep(), "sh", backend=server.remote, cancel=stop)
    wait_until(lambda: server.metric("hutch_running") == 1)
    case = {"call": "len", "args": [[[]] * 50_000], "expected": 0}
    with server.connect(request("/v1/judge", {"code": "", "cases": [case]})):
        wait_until(lambda: server.metric("hutch_queued") == 1)
        large = {"code": "#" * 2**17, "language": "python"}
        fusion = pool.submit(server.http.post, "/run_code", json=large)
        refused = server.http.post("/v1/run", json=large)
        assert refused.status_code == 429 and "Retry-After" in refused.headers
        assert fusion.result().status_code == 504
        assert server.http.post("/v1/sandboxes", json={}).status_code == 201
    stop.set()
    wait_until(lambda: server.http.post("/v1/run", json=large).status_code == 200)


@pytest.mark.parametrize("path", ["/v1/judge", "/v1/sandboxes", "/run_code"])
def test_a_body_of_too_many_values_is_refused_unparsed(impatient, path):
    before = impatient.peak_memory()
    body = '{"cases": [' + "{}," * 3_000_000 + "{}]}"
    answer = impatient.http.post(path, content=body, headers=JSON)
    assert answer.status_code == 413 and "1,048,576 JSON values" in answer.text
    assert impatient.peak_memory() - before < 64 * 2**20


@pytest.mark.parametrize(
    ("more", "status"),
    [
        (lambda: {"a" * 6_000_000: 1}, 422),
        (lambda: {"stdin": {"base64": "ab " * 2_000_000}}, 200),
        (lambda: {"stdin": "{}," * 2_000_000}, 200),
        (lambda: {"preload": ["ab." * 2_000_000 + "a"]}, 422),
    ],
    ids=["name", "base64", "json-as-text", "module"],
)
def test_long_text_takes_a_small_multiple_of_its_size(native, more, status):
    with serving() as server:
        before = server.peak_memory()
        assert server.http.post("/v1/run", json={"code": ""} | more()).status_code == status
        assert server.peak_memory() - before < 64 * 2**20


@pytest.mark.parametrize("route", ["run", "run_code", "exec", "stream", "file"])
def test_unread_replies_give_way_and_those_that_are_read_arrive_whole(native, stack, route):
    server = stack.enter_context(serving(constants=LITTLE_ROOM))
    server.http.post("/v1/sandboxes", json={"id": "a"})
    server.http.put("/v1/sandboxes/a/files/f", content=bytes(2**24))
    asked = {
        "run": [request("/v1/run", NOISY)] * 2,
        "run_code": [request("/run_code", NOISY | {"language": "python"})] * 2,
        "exec": [request("/v1/sandboxes/a/exec", NOISY)] * 2,
        "stream": [request("/v1/sandboxes/a/exec", {"command": "cat f", "stream": True})] * 10,
        "file": [head("/v1/sandboxes/a/files/f", method="GET")] * 10,
    }[route]
    for each in asked:
        sock = stack.enter_context(server.connect(each))
        sock.recv(1, socket.MSG_PEEK)
    if len(asked) == 2:  # the second was not sent until the first had gone
        assert "unread replies" in server.log()
    wait_until(lambda: "unread replies" in server.log())
    assert server.http.post("/v1/run", json=NOISY).json()["stderr"] == "\0" * 2**20


def test_readers_wait_for_each_other_and_none_is_dropped(native):
    with serving(constants=LITTLE_ROOM) as server, ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: server.http.post("/v1/run", json=NOISY), range(4)))
        assert [answer.json()["stdout"] for answer in answers] == ["\0" * 2**20] * 4


def frame(number, message):
    outbox = framing.Outbox()
    outbox.put(framing.REQUEST, number, framing.encode(message), urgent=False)
    return b"".join(outbox.peek())


def test_a_link_that_reads_nothing_is_sent_little_and_gives_way(native, stack):
    server = stack.enter_context(serving(constants=LITTLE_ROOM))
    server.http.post("/v1/sandboxes", json={"id": "a"})
    server.http.put("/v1/sandboxes/a/files/f", content=bytes(2**20))
    before = server.peak_memory()
    options = {"sock": server.connect(), "max_queue": 1, "close_timeout": 0}
    link = stack.enter_context(connect("ws://localhost/v1/link", **options))
    link.send(frame(1, {"op": "join", "id": "a"}))
    link.recv()
    read = {"op": "read", "sandbox": 1, "root": ["/workspace"], "path": "f"}
    link.send(b"".join(frame(number, read) for number in range(2, 200)))
    wait_until(lambda: "unread replies" in server.log())
    assert server.peak_memory() - before < 100 * 2**20


def test_a_link_that_sends_too_many_values_is_dropped_unless_remote_refuses_first(server):
    with connect("ws://localhost/v1/link", sock=server.connect()) as link:
        link.send(frame(1, {"op": "hello", "more": [{}] * 140_000}))
        with pytest.raises(ConnectionClosed):
            link.recv(60)
    with hutch.Sandbox(backend=server.remote) as box:
        with pytest.raises(hutch.PolicyError, match="too many values"):
            hutch.run("", backend=server.remote, env={f"A{n}": "" for n in range(140_000)})
        assert box.exec("true").ok


def test_a_link_can_have_many_reads_under_way(server):
    with hutch.Sandbox(backend=server.remote) as box, ThreadPoolExecutor(40) as pool:
        box.files.write("f", content := bytes(2**20))
        assert all(pool.map(lambda _: box.files.read_bytes("f") == content, range(80)))
