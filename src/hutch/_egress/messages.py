"""Reading where a request is going, and rewriting heads for the next hop. No I/O happens here."""

import re
from typing import NamedTuple

import h11

from hutch._egress.http_peer import Headers, values, without
from hutch._egress.refusals import Denied, Refusal
from hutch._model.hosts import Target, split_authority

Reply = h11.Response | h11.InformationalResponse

_URL = re.compile(rb"(https?)://(?:[^/?#@]*@)?([^/?#]*)([^#]*)", re.IGNORECASE)
_HOP_BY_HOP = (
    *(b"connection", b"keep-alive", b"te", b"trailer", b"upgrade"),
    *(b"proxy-authenticate", b"proxy-authorization", b"proxy-connection"),
)
_FRAMING = {b"host", b"content-length", b"transfer-encoding"}
_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]


class Origin(NamedTuple):
    target: Target
    tls: bool

    @property
    def authority(self) -> bytes:
        return str(self.target).removesuffix(":443" if self.tls else ":80").encode()


def connect_target(request: h11.Request) -> Target:
    found = split_authority(request.target.decode())
    if not found or not found[1]:
        raise Refusal(400, "CONNECT takes a host and a port, as in api.example.org:443")
    return Target(found[0], found[1])


def locate(request: h11.Request, tunnel: Origin | None) -> tuple[Origin, bytes]:
    """Where a request goes, and its path there."""
    if tunnel:
        # A server would go by a whole URL, and not by the Host header that was checked.
        if not request.target.startswith(b"/") or request.method == b"CONNECT":
            raise Denied(tunnel.target, "a request in a tunnel must name a path")
        origin, path = tunnel, request.target
    elif (url := _URL.fullmatch(request.target)) and (found := split_authority(url[2].decode())):
        tls = url[1].lower() == b"https"
        origin = Origin(Target(found[0], found[1] or (443 if tls else 80)), tls)
        path = url[3] if url[3].startswith(b"/") else b"/" + url[3]
    else:
        raise Refusal(400, "this is hutch's proxy; ask it for a whole http:// or https:// URL")
    host, port = origin.target
    for key, value in request.headers:
        named = key == b"host" and split_authority(value.decode("ascii", "replace"))
        if key == b"host" and named not in ((host, port), (host, None)):
            raise Denied(origin.target, "the Host header names another host")
    return origin, path


def onward_headers(request: h11.Request, origin: Origin, *, scrubbed: bool) -> Headers:
    headers = _end_to_end(request)
    if not any(key == b"host" for key, _ in request.headers):  # HTTP/1.0
        headers.insert(0, (b"Host", origin.authority))
    if b"websocket" in values(request.headers, b"upgrade"):
        if scrubbed:
            raise Denied(origin.target, "a WebSocket cannot be kept from repeating a secret")
        headers += _WEBSOCKET
    if scrubbed:  # ranges would fetch a stored secret in pieces too small to recognise
        headers = without(headers, b"accept-encoding", b"range", b"if-range", b"request-range")
        headers.append((b"Accept-Encoding", b"identity"))
    return headers


def reply_headers(reply: Reply) -> Headers:
    return _end_to_end(reply) + (_WEBSOCKET if reply.status_code == 101 else [])


def refusal_reply(refusal: Refusal) -> tuple[h11.Response, bytes]:
    """The status line says it too, because most clients show no more of a refused CONNECT."""
    text = str(refusal).encode("ascii", "replace")
    headers = [
        ("Content-Type", "text/plain"),
        ("Content-Length", str(len(text) + 1)),
        ("Connection", "close"),
    ]
    return h11.Response(status_code=refusal.status, reason=text, headers=headers), text + b"\n"


def _end_to_end(message: h11.Request | Reply) -> Headers:
    dropped = {*_HOP_BY_HOP, *values(message.headers, b"connection")} - _FRAMING
    if values(message.headers, b"transfer-encoding"):  # with both, two readers could disagree
        dropped.add(b"content-length")
    return without(message.headers.raw_items(), *dropped)
