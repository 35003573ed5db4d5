"""Judging the corpus through `hutch serve`, against doing so locally. Every verdict is checked."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import batches
import corpus
import peers
from harness import Benchmark, Missing, Target, timed

import hutch

_CLIENTS = 64


def benchmarks(quick):
    size, rounds = batches.workload(quick)
    return [
        Benchmark(
            "served",
            f"{size} programs with tests, from {_CLIENTS} clients",
            {
                "local": partial(batches.batch, size),
                "hutch": partial(over_http, size),
                "hutch.Remote": partial(over_remote, size),
            },
            [Target(1 / 0.7, "local")],
            rounds=rounds,
            unit="ms a job",
            note="The clients share the server's cores. The hutch row posts to /v1/judge, and the "
            f"last is run_many with concurrency={_CLIENTS}.",
        )
    ]


@contextlib.contextmanager
def serving(*flags):
    """Yields the URL of a server on loopback."""
    command = [sys.executable, "-m", "hutch", "serve", "--port", "0", *flags]
    env = {name: value for name, value in os.environ.items() if name != "HUTCH_TOKEN"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            first = server.stderr.readline()
            if not (found := re.search(r"http://\S+", first)):
                raise Missing(first.strip())
            threading.Thread(
                target=sys.stderr.writelines, args=[server.stderr], daemon=True
            ).start()
            yield found[0]
        finally:
            server.terminate()
            server.wait()


def over_http(size):
    programs, own = corpus.programs(size), threading.local()
    verdicts = [program.verdict for program in programs]

    def connect(url):
        own.connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def judge(program):
        body = json.dumps({"code": program.code, "cases": program.cases}).encode()
        own.connection.request("POST", "/v1/judge", body, {"Content-Type": "application/json"})
        return json.load(own.connection.getresponse())["verdict"]

    with (
        serving("--backend", peers.BACKEND) as url,
        ThreadPoolExecutor(_CLIENTS, initializer=connect, initargs=[url]) as clients,
    ):
        yield lambda: timed(lambda: list(clients.map(judge, programs)), verdicts) / size


def over_remote(size):
    programs = corpus.programs(size)
    verdicts = [program.verdict for program in programs]
    jobs = [hutch.Job(program.code, cases=program.cases) for program in programs]

    def work():
        outcomes = hutch.run_many(jobs, backend=hutch.Remote(url), concurrency=_CLIENTS)
        return [outcome.judgement.verdict for outcome in outcomes]

    with serving("--backend", peers.BACKEND) as url:
        yield lambda: timed(work, verdicts) / size
