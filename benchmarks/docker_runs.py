"""The docker backend beside the `docker` command and llm-sandbox, all on one image.

HUTCH_BENCHMARK_IMAGE names it. It needs `python` on its PATH, and is never pulled.
"""

import os
import subprocess
import time

import peers
from harness import Benchmark, Missing, Target, timed

import hutch

_IMAGE = os.environ.get("HUTCH_BENCHMARK_IMAGE", "hutch-test/python")
_OPTIONS = {"backend": hutch.Docker(pull="never"), "image": _IMAGE}
_RUN = ["docker", "run", "--rm", "--pull", "never", "--network", "none"]
_SETTLE = 0.7  # for a container's removal, or its replacement in a pool


def benchmarks(quick):
    rounds, calls = (2, 5) if quick else (5, 20)
    return [
        Benchmark(
            "docker-exec",
            "a command in an open container",
            {"docker exec": docker_exec, "hutch": open_sandbox},
            [Target(1 / 10, "docker exec")],
            rounds=rounds,
            calls=calls,
            warm_ups=3,
        ),
        Benchmark(
            "docker-pool",
            "print(1) in a fresh container from a warm pool",
            {"docker run": docker_run, "hutch": from_pool},
            [Target(1 / 20, "docker run")],
            rounds=2 * rounds,
            note="Giving the container back, and its replacement, are not timed.",
        ),
        Benchmark(
            "docker-cold",
            "print(1) in a new container",
            {"docker run": docker_run, "llm-sandbox": llm_sandbox, "hutch": cold},
            [Target(1.5, "docker run"), Target(1, "llm-sandbox", strictly=True)],
            rounds=2 * rounds,
            gap=_SETTLE,
            note="None has a network. hutch alone answers before its container is removed. "
            "llm-sandbox is spared its environment's set-up.",
        ),
    ]


def _require_image():
    peers.require_backend("docker")
    if subprocess.run(["docker", "image", "inspect", _IMAGE], capture_output=True).returncode:
        raise Missing(f"the engine has no {_IMAGE}; run tests/backends/docker/build-images")


def docker_exec():
    _require_image()
    container = peers.output_of([*_RUN, "--detach", _IMAGE, "sleep", "3600"]).decode().strip()
    try:
        yield lambda: timed(lambda: peers.output_of(["docker", "exec", container, "true"]), b"")
    finally:
        peers.output_of(["docker", "rm", "--force", container])


def open_sandbox():
    _require_image()
    with hutch.Sandbox(**_OPTIONS) as box:
        yield lambda: timed(lambda: box.exec(["true"]).status, "ok")


def docker_run():
    _require_image()
    command = [*_RUN, _IMAGE, "python", "-c", "print(1)"]
    yield lambda: timed(lambda: peers.output_of(command), b"1\n")


def from_pool():
    _require_image()

    def sample():
        def work():
            taken.append(pool.acquire())
            return taken[0].run("print(1)").stdout

        taken = []
        elapsed = timed(work, "1\n")
        pool.release(taken[0])
        time.sleep(2 * _SETTLE)  # or that work would slow the next contender
        return elapsed

    with hutch.Pool(size=2, **_OPTIONS) as pool:
        yield sample


def cold():
    _require_image()
    yield lambda: timed(lambda: hutch.run("print(1)", **_OPTIONS).stdout, "1\n")


def llm_sandbox():
    _require_image()
    try:
        from llm_sandbox import SandboxSession
    except ImportError:
        raise Missing("llm-sandbox is not installed") from None

    def work():
        with SandboxSession(
            lang="python",
            image=_IMAGE,
            keep_template=True,
            skip_environment_setup=True,
            runtime_configs={"network_mode": "none", "command": "python3"},  # as the official one
        ) as session:
            return session.run("print(1)").stdout

    yield lambda: timed(work, "1\n")
