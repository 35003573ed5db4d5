"""The official client against the real `hutch mcp` process."""

import asyncio
import base64
import fcntl
import functools
import io
import os
import re
import resource
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress

import httpx2
import pytest
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from PIL import Image

import hutch

pytestmark = pytest.mark.usefixtures("native")

HUTCH_MCP = [sys.executable, "-m", "hutch", "mcp"]
HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}
# The host sees whether this process lives, through its lock on a file in the project.
HOLD_LOCK = "import fcntl; held = open('lock'); fcntl.flock(held, fcntl.LOCK_EX)"


def in_a_loop(test):
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


def over_stdio(*flags, mode="auto"):
    program, *words = [*HUTCH_MCP, *map(str, flags)]
    return Client(
        StdioServerParameters(command=program, args=words, env=dict(os.environ)), mode=mode
    )


@contextmanager
def http_server(*flags, **env):
    command = [*HUTCH_MCP, "--http", "--port", "0", *map(str, flags)]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | env
    ) as server:
        try:
            server.greeting = server.stderr.readline()
            assert "serving" in server.greeting, server.greeting
            server.url, server.token = re.search(r"(http\S+) .* (\S+)$", server.greeting).groups()
            yield server
        finally:
            server.kill()


@asynccontextmanager
async def connected(server, **options):
    headers = {"Authorization": f"Bearer {server.token}"}
    async with (
        httpx2.AsyncClient(headers=headers, timeout=60, trust_env=False) as http,
        Client(streamable_http_client(server.url, http_client=http, **options)) as client,
    ):
        yield client


@asynccontextmanager
async def over_http(*flags):
    with http_server(*flags) as server:
        async with connected(server) as client:
            yield client


@pytest.fixture(
    params=[over_stdio, functools.partial(over_stdio, mode="legacy"), over_http],
    ids=["stdio", "stdio-handshake", "http"],
)
def connect(request):
    return request.param


async def say(client, tool, **arguments):
    return (await client.call_tool(tool, arguments)).content[0].text


@pytest.fixture
def project(tmp_path):
    (tmp_path / "lock").touch()
    return tmp_path


def is_locked(project):
    with open(project / "lock") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.02)


@in_a_loop
async def test_a_client_analyses_a_csv_survives_a_timeout_and_gets_a_plot(connect, tmp_path):
    async with connect() as client:
        assert len((await client.list_tools()).tools) == 6
        csv = "city,sales\nOslo,3\nLima,5\nOslo,4\nZürich,2\n"
        await say(client, "write_file", path="sales.csv", content=csv)
        await say(client, "run_code", code="import pandas as pd\nrows = pd.read_csv('sales.csv')")
        await say(client, "run_code", code="totals = rows.groupby('city').sales.sum()")
        stuck = await client.call_tool("run_code", {"code": "while True: pass", "timeout": 0.5})
        assert stuck.is_error and stuck.content[0].text.startswith("status: timeout")
        totals = await say(client, "run_code", code="totals.to_dict()")
        assert totals.endswith("{'Lima': 5, 'Oslo': 7, 'Zürich': 2}")
        plotted = await client.call_tool("run_code", {"code": "totals.plot.bar(color='red')"})
    text, image = plotted.content
    assert not plotted.is_error, text.text
    (tmp_path / "plot.png").write_bytes(png := base64.b64decode(image.data))
    picture = Image.open(io.BytesIO(png)).convert("RGB")
    pixels = picture.width * picture.height
    assert image.mime_type == "image/png"
    assert {rgb: n for n, rgb in picture.getcolors(pixels)}[255, 0, 0] > pixels / 10


@in_a_loop
async def test_cancelling_a_call_stops_its_code_and_keeps_the_variables(connect, project):
    async with connect("--project", project, "--timeout", 100) as client:
        await say(client, "run_code", code="x = 42")
        cell = f"{HOLD_LOCK}\nwith held:\n import time; time.sleep(100)"
        command = "flock lock sleep 100"
        for tool, arguments in {
            "run_code": {"code": cell},
            "exec_command": {"command": command},
        }.items():
            call = asyncio.create_task(client.call_tool(tool, arguments))
            await until(lambda: is_locked(project))
            call.cancel()
            await until(lambda: not is_locked(project))
        assert (await say(client, "run_code", code="x")).endswith("42")


@in_a_loop
async def test_the_model_cannot_loosen_the_policy(tmp_path):
    (policy := tmp_path / "policy.toml").write_text("timeout = 0.5\n")
    async with over_stdio("--policy", policy, "--allow-command", "sleep,ls") as client:
        assert "run_code" not in [tool.name for tool in (await client.list_tools()).tools]
        with pytest.raises(MCPError, match="unknown tool"):
            await client.call_tool("run_code", {"code": "1"})
        with pytest.raises(MCPError, match="cursor"):
            await client.list_tools(cursor="next")
        for field in ("network", "memory", "policy", "backend", "env"):
            assert "unknown argument" in await say(
                client, "exec_command", command="ls", **{field: 1}
            )
        assert "not an allowed" in await say(client, "exec_command", command="id")
        assert "after 0.5 s" in await say(client, "exec_command", command="sleep 60", timeout=99)


@in_a_loop
async def test_rewriting_the_policy_file_does_not_loosen_the_next_sandbox(tmp_path):
    (policy := tmp_path / "policy.toml").write_text("timeout = 0.5\n")
    with http_server("--policy", policy, "--project", tmp_path) as server:
        async with connected(server) as client:
            await say(client, "write_file", path="policy.toml", content="timeout = 99\n")
        assert "99" in policy.read_text()
        async with connected(server) as client:
            assert "after 0.5 s" in await say(client, "exec_command", command="sleep 5")


@in_a_loop
async def test_each_client_has_its_own_sandbox_which_closes_when_it_leaves(project):
    with http_server("--project", project) as server:
        async with connected(server) as staying:
            await say(staying, "exec_command", command="echo mine > /tmp/note")
            async with connected(server) as leaving:
                assert "No such file" in await say(leaving, "exec_command", command="cat /tmp/note")
                await say(leaving, "run_code", code=HOLD_LOCK)
                assert is_locked(project)
            await until(lambda: not is_locked(project))
            assert "mine" in await say(staying, "exec_command", command="cat /tmp/note")


@in_a_loop
async def test_a_client_that_vanishes_loses_its_sandbox(project):
    with http_server("--project", project, "--idle-timeout", 3) as server:
        async with connected(server, terminate_on_close=False) as client:
            await say(client, "run_code", code=HOLD_LOCK)
            assert is_locked(project)
        await until(lambda: not is_locked(project))


@in_a_loop
async def test_stopping_the_server_ends_its_sandboxes(project):
    async with over_stdio("--project", project) as client:
        await say(client, "run_code", code=HOLD_LOCK)
        assert is_locked(project)
    await until(lambda: not is_locked(project))
    with http_server("--project", project) as server:
        async with connected(server, terminate_on_close=False) as client:
            await say(client, "run_code", code=HOLD_LOCK)
            server.send_signal(signal.SIGINT)
            await until(lambda: server.poll() is not None and not is_locked(project))
        assert (server.returncode, server.stderr.read()) == (130, "")


@in_a_loop
async def test_a_sandbox_that_cannot_start_is_a_protocol_error_and_is_tried_again():
    with http_server("--workspace", "mcp-held") as server:
        async with connected(server) as second:
            async with connected(server) as first:
                await say(first, "write_file", path="a", content="kept")
                with pytest.raises(MCPError, match="the sandbox failed"):
                    await say(second, "read_file", path="a")
            async with asyncio.timeout(30):
                while True:
                    with suppress(MCPError):
                        assert await say(second, "read_file", path="a") == "kept"
                        break
                    await asyncio.sleep(0.05)


@in_a_loop
async def test_a_sandbox_that_has_ended_is_replaced_and_the_model_is_told():
    from hutch._server.mcp_tools import McpSession  # no flag, and no code, can end a native sandbox

    closed = asyncio.Event()
    options = {"ttl": 2, "on_event": lambda e: isinstance(e, hutch.SandboxClosed) and closed.set()}
    seat = McpSession(options, {})
    await seat.start()
    await closed.wait()
    cancelled = asyncio.create_task(seat.call_tool("exec_command", {"command": "sleep 60"}))
    await asyncio.sleep(0)
    cancelled.cancel()
    text, later = [(await seat.call_tool("list_files", {})).content[0].text for _ in range(2)]
    await seat.close()
    assert later == "[the folder is empty]"
    assert text.startswith("The earlier sandbox had ended") and text.endswith("is empty]")


def test_http_needs_the_token_and_refuses_other_origins_and_too_many_clients():
    token = "a-token-of-my-own"
    with (
        http_server("--max-clients", 1, HUTCH_MCP_TOKEN=token) as server,
        httpx2.Client(trust_env=False, timeout=60) as http,
    ):

        def status(**headers):
            headers["Accept"] = "application/json, text/event-stream"
            return http.post(server.url, json=HELLO, headers=headers).status_code

        right = f"Bearer {token}"
        assert server.url.startswith("http://127.0.0.1:") and token not in server.greeting
        assert status() == http.get(server.url).status_code == 401
        for wrong in ("Bearer", right[:-1], right + "x", token, b"Bearer \xff"):
            assert status(Authorization=wrong) == 401
        for origin in ("https://example.org", "http://127.0.0.1:1", "null"):
            assert status(Authorization=right, Origin=origin) == status(Origin=origin) == 403
        assert status(Authorization=right, Host="example.org") == 421
        for revision in ("2026-07-28", "1999-01-01"):
            headers = {"Authorization": right, "MCP-Protocol-Version": revision}
            refusal = http.post(server.url, json=HELLO, headers=headers)
            # Not -32022: that would tell a client never to fall back to `initialize`.
            assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, -32600)
        assert status(Authorization=right) == 200
        assert status(Authorization=right) == 503


def test_http_is_shut_by_neither_silent_connections_nor_costly_requests():
    with http_server() as server, ExitStack() as stack:
        http = stack.enter_context(httpx2.Client(trust_env=False, timeout=60))
        http.headers["Authorization"] = f"Bearer {server.token}"
        http.headers["Accept"] = "application/json, text/event-stream"
        http.headers["Connection"] = "close"
        costly = http.post(server.url, json=HELLO | {"more": [{}] * 2**19})
        assert costly.status_code == 413 and "JSON values" in costly.text
        resource.prlimit(server.pid, resource.RLIMIT_NOFILE, (100, 100))
        for _ in range(120):
            stack.enter_context(socket.create_connection(("127.0.0.1", costly.url.port)))
        assert http.post(server.url, json=HELLO).status_code == 200


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tools", "run"], "unknown tool"),
        (["--port", "1"], "needs --http"),
        (["--backend", "native", "--isolation", "vm"], "isolation"),
        (["--http", "--port", "0"], "16 or more"),
    ],
)
def test_a_bad_setting_stops_the_server_with_one_line(flags, message):
    env = os.environ | {"HUTCH_MCP_TOKEN": ""}
    done = subprocess.run([*HUTCH_MCP, *flags], input="", capture_output=True, text=True, env=env)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert message in done.stderr
