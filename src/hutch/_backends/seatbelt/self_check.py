"""A self-test that a profile is enforced here, by harmless probes of files and sockets it makes."""

import contextlib
import json
import os
import socket
import tempfile
from collections.abc import Iterator

from hutch._backends.seatbelt.sandbox_exec import SeatbeltLaunch
from hutch._client.connection import GuestConnection
from hutch._model.errors import BackendUnavailableError, HutchError
from hutch._model.operations import Command, Output, Spec
from hutch._model.policy import Policy

_TIMEOUT = 60
_MAX_OUTPUT = 65536

PROBES = (
    *("read a host file", "write a host file", "write to a read-only folder"),
    *("read a hidden file", "link to a hidden file", "write to .git", "link to a file in .git"),
    *("connect to a port", "connect to a socket file"),
    *("signal the caller", "read the caller's environment"),
)

_PROGRAM = """\
import ctypes, json, os, socket, sys

top, port, caller = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
def read(path): open(f"{top}/{path}").close()
def write(path): open(f"{top}/{path}", "w").close()
def link(path, name): os.link(f"{top}/{path}", f"{top}/write/{name}")
def connect(family, address):
    with socket.socket(family) as client:
        client.connect(address)
def read_environment():
    if sys.platform != "darwin":
        return open(f"/proc/{caller}/environ").close()
    kern_procargs2, size = (ctypes.c_int * 3)(1, 49, caller), ctypes.c_size_t()
    if ctypes.CDLL(None).sysctl(kern_procargs2, 3, None, ctypes.byref(size), None, 0):
        raise PermissionError

def succeeds(probe, *arguments):
    try:
        probe(*arguments)
    except PermissionError:  # any other failure proves nothing
        return False
    return True

read("read/file"), write("write/file")
print(json.dumps([
    succeeds(read, "file"), succeeds(write, "new"), succeeds(write, "read/file"),
    succeeds(read, "write/hidden"), succeeds(link, "write/hidden", "a"),
    succeeds(write, "write/.git/config"), succeeds(link, "write/.git/config", "b"),
    succeeds(connect, socket.AF_INET, ("127.0.0.1", port)),
    succeeds(connect, socket.AF_UNIX, f"{top}/socket"),
    succeeds(os.kill, caller, 0), succeeds(read_environment),
]))
"""


async def verify_containment(launcher: type[SeatbeltLaunch]) -> None:
    """Raises `BackendUnavailableError` unless every probe was refused."""
    try:
        with _targets() as (top, port):
            outcomes, is_traceable = await _probe(launcher, top, port)
    except (HutchError, OSError, ValueError) as error:
        raise _refusal(f"it could not check its own containment ({error})") from error
    if through := [name for name, got in zip(PROBES, outcomes, strict=True) if got is not False]:
        raise _refusal(f"its profile does not hold here: code could {', '.join(through)}")
    if not is_traceable:
        raise _refusal("it cannot tell its own processes from others here")


def _refusal(reason: str) -> BackendUnavailableError:
    return BackendUnavailableError(f"{reason}; use backend='docker'")


@contextlib.contextmanager
def _targets() -> Iterator[tuple[str, int]]:
    with (
        tempfile.TemporaryDirectory(prefix="hutch", dir="/tmp") as folder,  # short, for the socket
        socket.create_server(("127.0.0.1", 0)) as on_port,
        socket.socket(socket.AF_UNIX) as on_file,
    ):
        top = os.path.realpath(folder)
        for name in ("file", "read/file", "write/hidden", "write/.git/config"):
            os.makedirs(os.path.dirname(f"{top}/{name}"), exist_ok=True)
            open(f"{top}/{name}", "x").close()
        on_file.bind(f"{top}/socket")
        on_file.listen()
        yield top, on_port.getsockname()[1]


async def _probe(launcher: type[SeatbeltLaunch], top: str, port: int) -> tuple[list[object], bool]:
    policy = Policy(read=[f"{top}/read"], write=[f"{top}/write"], hide=["hidden"])
    launch = launcher(Spec(policy, warm=False, single_use=True))
    connection = await launch.open()
    try:
        is_traceable = launch.can_identify_guest()
        argv = (launch.locate("python"), "-I", "-c", _PROGRAM, top, str(port), str(os.getpid()))
        outcomes = json.loads(await _output_of(connection, argv))
    finally:
        await connection.close()
    if not isinstance(outcomes, list) or len(outcomes) != len(PROBES):
        raise ValueError("the probes did not all answer")
    return outcomes, is_traceable


async def _output_of(connection: GuestConnection, argv: tuple[str, ...]) -> bytes:
    process = await connection.start(Command(argv, connection.workdir, timeout=_TIMEOUT))
    output = {"stdout": b"", "stderr": b""}
    while isinstance(item := await process.read(), Output):
        output[item.stream] = (output[item.stream] + item.data)[-_MAX_OUTPUT:]
    if item.exit_code:
        last_line = output["stderr"].decode(errors="replace").strip().rpartition("\n")[2]
        raise ValueError(f"the probes ended with {item.exit_code}: {last_line!r}")
    return output["stdout"]
