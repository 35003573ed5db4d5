"""`hutch serve`."""

import argparse
import contextlib
import os
import signal
import socket
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from hutch._cli.parser import UsageError
from hutch._cli.policy_flags import add_policy_flags, flag_for, sandbox_options
from hutch._cli.streams import say
from hutch._model.error_text import quote
from hutch._model.limits import parse_duration
from hutch._model.sizes import parse_size

if TYPE_CHECKING:
    from hutch._server.ceiling import Ceiling
    from hutch._server.service import Settings

_TOKEN_VARIABLE = "HUTCH_TOKEN"
_EXTRA = ("fastapi", "uvicorn", "websockets", "prometheus_client")
_BACKLOG = 2048
_TCP_USER_TIMEOUT_MS = 80_000
_MAX_TOKEN_FILE = 4096


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hutch serve [FLAGS]"
    parser.epilog = "The sandbox's flags are the most that a client can have. --memory is 1g here."
    about = f"The token is ${_TOKEN_VARIABLE} or a file's content. Without one, it serves only you."
    add = parser.add_argument_group("listening", about).add_argument
    add("--host", default="127.0.0.1", metavar="ADDRESS", help="(default 127.0.0.1)")
    add("--port", type=int, default=8080, help="0 takes any free one (default 8080)")
    add("--token-file", metavar="FILE", help="read the token from here")
    add = parser.add_argument_group("load").add_argument
    for flag, metavar, kind, default, meaning in (
        ("--concurrency", "N", int, None, "runs at once (default: what the CPUs and memory hold)"),
        ("--queue", "N", int, 1024, "runs that may wait for their turn"),
        ("--queue-timeout", "SECONDS", float, 300, "how long they may wait"),
        ("--max-sandboxes", "N", int, 64, "lasting sandboxes at once"),
        ("--max-body", "SIZE", str, "32m", "one request, but for a streamed file"),
        ("--idle-timeout", "SECONDS", float, 900, "close a sandbox in which nothing runs"),
        ("--ttl", "SECONDS", float, 86400, "close a sandbox this long after its start"),
        ("--grace", "SECONDS", float, 30, "how long a stop waits for what is under way"),
    ):
        meaning += f" (default {default})" if default else ""
        add(flag, metavar=metavar, type=kind, default=default, help=meaning)
    add = parser.add_argument_group("packages").add_argument
    add("--package", metavar="NAME", action="append", help="install this for every sandbox")
    add_policy_flags(parser)


def run(args: argparse.Namespace) -> int:
    if not all(map(find_spec, _EXTRA)):
        raise UsageError(f"the server extra is missing; run `pip install {' '.join(_EXTRA)}`")
    import asyncio

    from hutch._runtime import event_loop
    from hutch._runtime.sync_bridge import wait_for
    from hutch._server.serving import serve

    options = _ceiling_options(args)
    settings = _settings(args, options)
    _raise_open_file_limit()
    signals: asyncio.Queue[object] = asyncio.Queue()
    with _listen(args.host, args.port, settings.token) as listener:
        host, port = listener.getsockname()[:2]
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"

        def on_ready(ceiling: "Ceiling") -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, lambda *_: event_loop.call_soon(signals.put_nowait, None))
            backend, auth = ceiling.backend.name, "a token" if settings.token else "no token"
            say(f"serving at {url} on {backend}, {settings.concurrency} runs at once, with {auth}")

        wait_for(serve(options, settings, listener, signals, on_ready))
    return 0


def _raise_open_file_limit() -> None:
    """At the usual 1,024, waiting clients would take the descriptors that sandboxes need."""
    if sys.platform != "win32":
        import resource

        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        with contextlib.suppress(ValueError):  # macOS says "unlimited", and then refuses that
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _ceiling_options(args: argparse.Namespace) -> dict[str, Any]:
    from hutch._model.policy import resolve_policy
    from hutch._server.ceiling import default_policy

    options = sandbox_options(args)
    if "workspace" in options:
        raise UsageError("--workspace can be held by one sandbox only; share a folder with --read")
    # Read once: the code may be able to write to the file, and later sandboxes must ignore that.
    policy = resolve_policy(options.get("policy"), {}) if args.policy else default_policy()
    return options | {"policy": policy, "packages": args.package}


def _settings(args: argparse.Namespace, options: dict[str, Any]) -> "Settings":
    from hutch._batch.capacity import this_machine
    from hutch._sandbox.options import parse_setup
    from hutch._server.service import Settings

    if args.concurrency is None:
        policy = parse_setup(options, (), single_use=True).spec.policy
        args.concurrency = this_machine().max_jobs(policy)
    counts = {"concurrency": 1, "queue": 0, "max_sandboxes": 0}
    for name, minimum in counts.items():
        if getattr(args, name) < minimum:
            raise UsageError(f"{flag_for(name)} must be {minimum} or more")
    values = {name: getattr(args, name) for name in counts}
    for name in ("queue_timeout", "idle_timeout", "ttl", "grace"):
        values[name] = parse_duration(getattr(args, name), flag_for(name))
    return Settings(
        token=_token(args.token_file),
        max_body=parse_size(args.max_body, "--max-body"),
        **values,
    )


def _token(path: str | None) -> str | None:
    """Never a flag's value, which every user of the machine could read."""
    from hutch._backends.remote.backend import TOKEN

    source, token = _TOKEN_VARIABLE, os.environ.get(_TOKEN_VARIABLE)
    if path is not None:
        source = f"the token in {quote(path)}"
        try:
            with open(path, encoding="utf-8-sig", errors="replace") as file:
                token = file.read(_MAX_TOKEN_FILE)
        except OSError as error:
            raise UsageError(f"cannot read --token-file {quote(path)}: {error.strerror}") from None
    if token is not None and not TOKEN.fullmatch(token := token.strip()):
        raise UsageError(f"{source} must be 16 to 1024 ASCII characters, with no spaces")
    return token


def _listen(host: str, port: int, token: str | None) -> socket.socket:
    from hutch._os import socket_owner
    from hutch._server.api.guard import is_loopback

    if not 0 <= port < 2**16:
        raise UsageError("--port must be from 0 to 65535")
    host = host.strip("[]")
    if token is None and not is_loopback(host):
        raise UsageError(
            f"--host {quote(host)} would let other machines run code here; "
            f"set {_TOKEN_VARIABLE} to a long random token, or give --token-file"
        )
    address = "127.0.0.1" if host.lower() == "localhost" else host
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((address, port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:
        reason = getattr(error, "strerror", "it is no address").partition(" (while")[0]
        raise UsageError(
            f"cannot listen on {quote(host)}, port {port}: {reason}; try another --host or --port"
        ) from None
    if token is None and not socket_owner.can_tell_users_apart(address):
        listener.close()
        raise UsageError(
            "this system does not say which user a connection comes from, so others could run "
            f"code here; set {_TOKEN_VARIABLE} to a long random token, or give --token-file"
        )
    # Connections inherit it. asyncio would set it only on a socket that names its protocol.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if sys.platform == "linux":  # or unacknowledged output would keep a dead client's sandbox
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _TCP_USER_TIMEOUT_MS)
    return listener
