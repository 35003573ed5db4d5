"""A download through the allow-list proxy, beside a plain asyncio relay. All is on the loopback."""

import contextlib
import os
import subprocess
import sys
from functools import partial

from harness import Benchmark, Target, verify

import hutch

_SERVER = r"""
import socket, sys
size, block = int(sys.argv[1]), bytes(2**20)
with socket.create_server(("127.0.0.1", 0)) as server:
    print(server.getsockname()[1], flush=True)
    while True:
        with server.accept()[0] as client:
            client.recv(65536)
            client.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
            for _ in range(size // len(block)):
                client.sendall(block)
"""
_RELAY = """
import asyncio, sys
async def pour(reader, writer):
    while data := await reader.read(2**18):
        writer.write(data)
        await writer.drain()
    writer.close()
async def serve(reader, writer):
    onward = await asyncio.open_connection("127.0.0.1", int(sys.argv[1]), limit=2**18)
    await asyncio.gather(pour(reader, onward[1]), pour(onward[0], writer))
async def main():
    server = await asyncio.start_server(serve, "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()
asyncio.run(main())
"""
_CLIENT = """
import http.client, os, sys, time
way, port, path = sys.argv[1], int(sys.argv[2]), "/"
first_hop = port if way == "direct" else int(os.environ["HTTP_PROXY"].rpartition(":")[2])
client, buffer, size = http.client.HTTPConnection("127.0.0.1", first_hop), bytearray(2**20), 0
if way == "tunnel":
    client.set_tunnel("127.0.0.1", port)
elif way == "http":
    path = f"http://127.0.0.1:{port}/"
start = time.perf_counter()
client.request("GET", path)
reply = client.getresponse()
while count := reply.readinto(buffer):
    size += count
print(size, time.perf_counter() - start)
"""


def benchmarks(quick):
    size = (4 if quick else 200) * 2**20
    return [
        Benchmark(
            name,
            f"a {size // 2**20} MiB download through the proxy, {title}",
            {"asyncio relay": partial(relayed, size), "hutch": partial(proxied, size, way)},
            [Target(2, "asyncio relay")],
            rounds=1 if quick else 7,
            warm_ups=0 if quick else 1,
            note="The client times itself, but CPU times include its start. The relay has no "
            "sandbox, and reads 256 KiB at a time.",
        )
        for name, way, title in (
            ("download", "tunnel", "in a tunnel, as HTTPS goes"),
            ("download-http", "http", "as plain HTTP"),
        )
    ]


@contextlib.contextmanager
def _listening(code, argument):
    command = [sys.executable, "-c", code, str(argument)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def _milliseconds(printed, size):
    received, seconds = printed.split()
    verify(int(received), size)
    return float(seconds) * 1000


def relayed(size):
    with _listening(_SERVER, size) as server, _listening(_RELAY, server) as port:
        command = [sys.executable, "-c", _CLIENT, "direct", port]
        yield lambda: _milliseconds(subprocess.check_output(command), size)


def proxied(size, way, backend="native"):
    os.environ["no_proxy"] = "*"
    with (
        _listening(_SERVER, size) as port,
        hutch.Sandbox(backend=backend, network=[f"127.0.0.1:{port}"]) as box,
    ):
        yield lambda: _milliseconds(box.run(_CLIENT, args=[way, port]).check().stdout, size)
