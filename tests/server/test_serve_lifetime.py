"""Starting, overload and stopping."""

import asyncio
import os
import resource
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from support_serve import TOKEN, is_running, new_sleep, serving, wait_until
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import hutch
from hutch._cli import main
from hutch._server.admission import AdmissionQueue


@pytest.fixture(scope="module")
def small(native):
    flags = "--concurrency", "1", "--queue", "1", "--max-sandboxes", "1"
    with serving(*flags) as server:
        yield server


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "HUTCH_TOKEN"),
        (["--host", "::"], "HUTCH_TOKEN"),
        (["--host", ""], "HUTCH_TOKEN"),
        (["--token-file", "/dev/null"], "16 to 1024"),
        (["--token-file", "/nowhere"], "No such file"),
        (["--port", "70000"], "--port"),
        (["--concurrency", "0"], "--concurrency"),
        (["--ttl", "-1"], "--ttl"),
        (["--max-body", "big"], "--max-body"),
        (["--workspace", "w"], "--workspace"),
        (["--port", "0", "--backend", "nativ"], "did you mean"),
    ],
)
def test_bad_flags_start_nothing(flags, cause, capfd, monkeypatch):
    monkeypatch.delenv("HUTCH_TOKEN", raising=False)
    if "--host" in flags:  # should the refusal fail, still nothing listens there
        monkeypatch.delattr(socket, "create_server")
    assert main(["serve", *flags]) == 125
    assert cause in capfd.readouterr().err


def test_a_port_in_use_is_named(small, capfd):
    assert main(["serve", "--port", str(small.port)]) == 125
    assert "already in use" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:1", 200),
        ("[::1]:1", 200),
        ("rebound.test", 403),
        ("127.0.0.1.rebound.test", 403),
        ("rebound.test@localhost", 403),
        ("[", 403),
    ],
)
def test_without_a_token_only_loopbacks_names_are_answered(small, host, status):
    assert small.http.get("/metrics", headers={"Host": host}).status_code == status


@pytest.mark.parametrize(("host", "origin"), [("localhost", "https://page.test"), ("x.test", None)])
def test_a_web_page_cannot_open_a_link(small, host, origin):
    sock = socket.create_connection(("127.0.0.1", small.port))
    with sock, pytest.raises(InvalidStatus, match="403"):
        connect(f"ws://{host}/v1/link", sock=sock, origin=origin)


def test_overload_is_refused_with_advice_and_the_queue_goes_on(small):
    holder = hutch.Sandbox(backend=small.remote)
    with holder, ThreadPoolExecutor() as pool:
        assert small.http.post("/v1/sandboxes", json={}).status_code == 429
        with pytest.raises(hutch.BackendError, match="--max-sandboxes"):
            hutch.Sandbox(backend=small.remote).start()

        stop = threading.Event()
        busy = pool.submit(hutch.run, new_sleep(), "bash", backend=small.remote, cancel=stop)
        wait_until(lambda: small.metric("hutch_running") == 1)
        queued = pool.submit(small.http.post, "/v1/run", json={"code": "print(1)", "timeout": 5})
        wait_until(lambda: small.metric("hutch_queued") == 1)
        refused = small.http.post("/v1/run", json={"code": ""})
        assert refused.status_code == 429 and int(refused.headers["Retry-After"]) >= 1
        fusion = small.http.post("/run_code", json={"code": "", "language": "python"})
        assert fusion.status_code == 504
        stop.set()
        assert busy.result().status == "cancelled"
        assert queued.result().json()["stdout"] == "1\n"


def test_waiting_clients_leave_descriptors_for_the_sandboxes(native):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with ExitStack() as stack:
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
        server = stack.enter_context(serving())
        assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (limits[1],) * 2


def test_the_wait_for_a_worker_is_bounded():
    async def second_in_line():
        gate = AdmissionQueue(1, 1, 0.01, lambda _: None)
        async with gate.slot():
            with pytest.raises(hutch.BackendError, match="no worker came free"):
                async with gate.slot():
                    pass
        async with gate.slot():
            return gate.active, gate.waiting

    assert asyncio.run(second_in_line()) == (1, 0)


def test_remote_waits_out_a_full_queue(small):
    with ThreadPoolExecutor(12) as pool:
        results = pool.map(lambda n: hutch.run(f"print({n})", backend=small.remote), range(12))
        assert [int(result.stdout) for result in results] == list(range(12))


def test_a_stop_finishes_what_is_under_way_and_takes_nothing_new(native, tmp_path):
    token_file = tmp_path / "token"
    token_file.write_bytes(f"\ufeff{TOKEN}\r\n\r\n".encode())
    flags = "--grace", "100", "--read", str(tmp_path), "--token-file", str(token_file)
    with (
        serving(*flags, token=TOKEN, env={"HUTCH_TOKEN": "the-file-comes-before-this"}) as server,
        ThreadPoolExecutor() as pool,
    ):
        left = new_sleep()
        box = hutch.Sandbox(backend=server.remote, detach=True)
        spawned = box.spawn(left)
        code = f"until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo done"
        under_way = pool.submit(server.http.post, "/v1/run", json={"code": code, "language": "sh"})
        wait_until(lambda: server.metric("hutch_running") == 1)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        assert server.http.post("/v1/run", json={"code": ""}).status_code == 503
        with pytest.raises(hutch.BackendUnavailableError, match="stopping"):
            hutch.run("", backend=server.remote)
        (tmp_path / "go").touch()
        assert under_way.result().json()["stdout"] == "done\n"
        assert server.process.wait(60) == 0
        assert not is_running(left)
        with pytest.raises(hutch.BackendError):  # and never a result
            spawned.wait()


def test_a_server_that_dies_is_an_error_and_its_successor_is_used(native):
    sleep = new_sleep()
    with serving() as server, ThreadPoolExecutor() as pool:
        running = pool.submit(hutch.run, sleep, "bash", backend=server.remote)
        wait_until(lambda: is_running(sleep))
        server.process.kill()
        with pytest.raises(hutch.BackendError, match="closed the connection"):
            running.result()
        wait_until(lambda: not is_running(sleep))
    with serving("--port", str(server.port)):
        assert hutch.run("print(1)", backend=server.remote).stdout == "1\n"
