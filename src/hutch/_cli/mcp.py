"""`hutch mcp`."""

import argparse
import os
import re
import signal
from importlib.util import find_spec
from typing import TYPE_CHECKING

from hutch._cli.parser import UsageError
from hutch._cli.policy_flags import add_policy_flags, sandbox_options, split_commas
from hutch._cli.streams import say
from hutch._model.limits import parse_duration
from hutch._model.policy import resolve_policy

if TYPE_CHECKING:
    from hutch._server.mcp_tools import McpSession

_TOKEN_VARIABLE = "HUTCH_MCP_TOKEN"
_HTTP_DEFAULTS = {"port": 8765, "max_clients": 16, "idle_timeout": 1800}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "hutch mcp [FLAGS]"
    add = parser.add_argument_group("the tools").add_argument
    add("--tools", metavar="NAME,...", action="append", help="serve only these (default: all six)")
    add(
        "--allow-command", metavar="NAME,...", action="append", help="run only these, with no shell"
    )
    add("--max-timeout", metavar="SECONDS", type=float, help="let a call ask for over --timeout")
    add("--max-text", metavar="N", type=int, help="characters in one answer (default 16000)")
    add("--validate", action="store_true", help="refuse code that `hutch check` would flag")
    about = f"The token is ${_TOKEN_VARIABLE}. Without that, one is made up and printed."
    add = parser.add_argument_group("HTTP, in place of stdio", about).add_argument
    add("--http", action="store_true", help="serve at http://127.0.0.1:PORT/mcp")
    add("--port", type=int, help="0 takes any free one (default 8765)")
    add("--max-clients", metavar="N", type=int, help="sessions at once (default 16)")
    add("--idle-timeout", metavar="SECONDS", type=float, help="drop a silent client (default 1800)")
    add_policy_flags(parser)


def run(args: argparse.Namespace) -> int:
    for name, default in _HTTP_DEFAULTS.items():
        if getattr(args, name) is None:
            setattr(args, name, default)
        elif not args.http:
            raise UsageError(f"--{name.replace('_', '-')} needs --http")
    if not find_spec("mcp_types"):  # which came with version 2
        raise UsageError("the mcp extra is missing; run `pip install 'mcp>=2.4,<2.5'`")
    import asyncio

    from hutch._server.mcp_tools import McpSession, serve_stdio

    options = sandbox_options(args)
    # Read once: the code may be able to write to the file, and later sandboxes must ignore that.
    options["policy"] = resolve_policy(options.get("policy"), {})
    tool_options = {
        "include": args.tools and split_commas(args.tools),
        "allowed_commands": args.allow_command and split_commas(args.allow_command),
        "max_timeout": args.max_timeout,
        "max_text": args.max_text,
        "validate": args.validate,
    }
    session = McpSession(options, tool_options)
    if args.http:
        _serve_http(session, args)
    else:
        # A thread that reads stdin cannot be interrupted, and sandboxes end with their owner.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        asyncio.run(serve_stdio(session))
    return 0


def _serve_http(session: "McpSession", args: argparse.Namespace) -> None:
    import asyncio
    import secrets
    import socket

    from hutch._server.mcp_http import serve_http

    given = os.environ.get(_TOKEN_VARIABLE)
    if given is not None and not re.fullmatch(r"[!-~]{16,}", given):
        raise UsageError(f"{_TOKEN_VARIABLE} must be 16 or more ASCII characters, with no spaces")
    if args.max_clients < 1:
        raise UsageError("--max-clients must be 1 or more")
    if not 0 <= args.port < 2**16:
        raise UsageError("--port must be from 0 to 65535")
    idle_timeout = parse_duration(args.idle_timeout, "--idle-timeout")
    token = given or secrets.token_urlsafe(32)
    try:
        listener = socket.create_server(("127.0.0.1", args.port))
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise UsageError(f"cannot listen on port {args.port}: {reason}; try --port") from None
    with listener:
        # Connections inherit it. Without it, each answer waits 40 ms for a delayed acknowledgement.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        shown = f"in {_TOKEN_VARIABLE}" if given else token
        serving = serve_http(
            session,
            listener,
            token,
            max_clients=args.max_clients,
            idle_timeout=idle_timeout,
            on_ready=lambda: say(f"serving MCP at {url} with the token {shown}"),
        )
        asyncio.run(serving)
