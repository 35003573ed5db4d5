"""The `docker` command, as the tests' independent view of the engine."""

import contextlib
import json
import os
import subprocess
import time
from pathlib import Path

from support_needs import unavailable

import hutch
import hutch.testing

DEBIAN = "hutch-test/debian"
BUSYBOX = "hutch-test/busybox"
PYTHON = "hutch-test/python"
NODE = "hutch-test/node"

# On every container and image of this test run, so that another user of the engine is no bother.
RUN = os.urandom(6).hex()


def docker(*words, **options):
    done = subprocess.run(["docker", *words], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def backend(**options):
    """One that never asks a registry, unless it is told to."""
    labels = {"test-run": RUN, **options.pop("labels", {})}
    return hutch.Docker(**{"pull": "never", "image": DEBIAN, "labels": labels, **options})


def build_images(*names):
    script = Path(__file__).parents[1] / "backends/docker/build-images"
    built = subprocess.run([script, *names], capture_output=True, text=True)
    if built.returncode:
        unavailable("docker", f"the test images cannot be built: {built.stderr[-300:]}")


def containers(label):
    return docker("ps", "--all", "--quiet", "--filter", f"label={label}").split()


def inspect(name):
    return json.loads(docker("inspect", name))[0]


@contextlib.contextmanager
def opened(configured=None, **options):
    """A sandbox, and its container's id."""
    name = os.urandom(6).hex()
    with hutch.Sandbox(backend=backend(labels={"box": name}, **configured or {}), **options) as box:
        (container,) = containers(f"box={name}")
        yield box, container


@contextlib.contextmanager
def derived(base, *instructions):
    """An image that lasts as long as the block."""
    tag = f"hutch-test/{RUN}-{os.urandom(3).hex()}"
    dockerfile = "\n".join([f"FROM {base}", *instructions])
    env = os.environ | {"DOCKER_BUILDKIT": "0"}
    docker("build", "--network=none", "--force-rm", "--tag", tag, "-", input=dockerfile, env=env)
    try:
        yield tag
    finally:
        eventually(lambda: not docker("ps", "--all", "--quiet", "--filter", f"ancestor={tag}"))
        docker("image", "rm", tag)


def eventually(condition, patience=60):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, "it did not come about"
        time.sleep(0.1)
    return found
