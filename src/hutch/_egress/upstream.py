"""The caller's own proxy, if its environment names one."""

import base64
import urllib.request
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote_to_bytes, urlsplit

import h11

from hutch._egress import socks
from hutch._egress.http_peer import Headers, Peer
from hutch._egress.refusals import Unreachable
from hutch._egress.scrub import encoded_forms
from hutch._egress.streams import Stream
from hutch._model.errors import PolicyError
from hutch._model.hosts import Target

_PORTS = {"http": 80, "https": 443, "socks5": 1080, "socks5h": 1080}
_MAX_SOCKS_LOGIN_LENGTH = 255


@dataclass(frozen=True)
class Upstream:
    scheme: str
    at: Target
    login: tuple[bytes, bytes] | None = field(repr=False)

    @property
    def speaks_http(self) -> bool:
        return self.scheme.startswith("http")

    @property
    def headers(self) -> Headers:
        return [(b"Proxy-Authorization", b"Basic " + self._token)] if self._token else []

    @cached_property
    def redactions(self) -> dict[bytes, bytes]:
        """What to replace in its replies: error pages and TRACE replies can echo our login."""
        return dict.fromkeys(encoded_forms(self._token.decode()), b"hidden") if self._token else {}

    @property
    def _token(self) -> bytes:
        return base64.b64encode(b":".join(self.login or ()))

    async def tunnel(self, stream: Stream, to: Target, named: Target) -> None:
        """Tunnel `stream` to `to`, which the code knows as `named`."""
        if not self.speaks_http:
            if not await socks.connect(stream, to, self.login):
                raise Unreachable(named, "the upstream proxy refused")
            return
        proxy = Peer(stream, h11.CLIENT)
        headers = [(b"Host", str(to).encode()), *self.headers]
        await proxy.send(h11.Request(method="CONNECT", target=str(to), headers=headers))
        await proxy.send(h11.EndOfMessage())
        while not isinstance(reply := await proxy.receive(), h11.Response):
            pass
        if reply.status_code >= 300:
            raise Unreachable(named, f"the upstream proxy answered {reply.status_code}")
        proxy.detach()


def find_upstreams() -> dict[str, Upstream]:
    """By the scheme that each is for: "http" and "https"."""
    named = urllib.request.getproxies()
    sources = {scheme: scheme if scheme in named else "all" for scheme in ("http", "https")}
    return {scheme: _parse(named[key], key) for scheme, key in sources.items() if key in named}


def is_exempt(target: Target) -> bool:
    """By NO_PROXY. This may block, where the system's own settings are asked."""
    return bool(urllib.request.proxy_bypass(str(target)))


def _parse(url: str, key: str) -> Upstream:
    try:
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        user, password = map(unquote_to_bytes, (parts.username or "", parts.password or ""))
        fits = parts.scheme.startswith("http") or len(user + password) <= _MAX_SOCKS_LOGIN_LENGTH
        if parts.scheme in _PORTS and parts.hostname and fits:
            at = Target(parts.hostname, parts.port or _PORTS[parts.scheme])
            return Upstream(parts.scheme, at, (user, password) if user else None)
    except ValueError:
        pass
    raise PolicyError(  # without the value, which may hold a password
        f"{key.upper()}_PROXY does not name a proxy that hutch can use; write it as "
        "http://host:port, https://host:port or socks5://host:port, or unset it"
    )
