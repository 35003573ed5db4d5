"""Fetching a URL, with size and time limits."""

import base64
import http.client
import time
import urllib.error
import urllib.parse
import urllib.request
from typing import Any

from hutch._model.error_text import quote
from hutch._model.errors import BackendError, PolicyError
from hutch._wasm_modules.module_errors import too_large

READ_TIMEOUT = 30.0
LONGEST_DOWNLOAD = 300.0

_NOT_THERE = (401, 403, 404, 410)
_ESCAPED_ALREADY = "%/:=&?~+!$,;'@()*[]"


def get(url: str, max_size: int, accept: str = "*/*") -> bytes:
    """Raises `PolicyError` where the address is at fault, and `BackendError` where a server is."""
    shown = quote(without_secrets(url))
    deadline = time.monotonic() + LONGEST_DOWNLOAD
    body = bytearray()
    try:
        opener = urllib.request.build_opener(_Redirects)
        with opener.open(_request(url, accept), timeout=READ_TIMEOUT) as response:
            if (response.length or 0) > max_size:
                raise too_large(shown, max_size)
            while chunk := response.read1(2**16):
                body += chunk
                if len(body) > max_size:
                    raise too_large(shown, max_size)
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {LONGEST_DOWNLOAD:g} s")
            if response.length:
                raise ConnectionError(f"it ended {response.length} bytes early")
    except PolicyError:
        raise
    except urllib.error.HTTPError as error:
        error.close()
        if error.code in _NOT_THERE:
            raise PolicyError(f"{shown} answered HTTP {error.code}; check the address") from None
        raise BackendError(f"{shown} answered HTTP {error.code}; try again later") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        reason = quote(str(error.reason if isinstance(error, urllib.error.URLError) else error))
        raise BackendError(
            f"{shown} could not be fetched: {reason}; check the address, or try again later"
        ) from None
    return bytes(body)


def without_secrets(url: str) -> str:
    """Passwords and signatures live before the host and after the path."""
    scheme, _, rest = url.partition("#")[0].partition("?")[0].partition("://")
    authority, slash, path = rest.partition("/")
    return f"{scheme}://{authority.rpartition('@')[2]}{slash}{path}"


def _request(url: str, accept: str) -> urllib.request.Request:
    try:
        parts = urllib.parse.urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        raise PolicyError(
            f"{quote(without_secrets(url))} is not an address like https://example.org/tool.wasm"
        )
    credentials, _, host = parts.netloc.rpartition("@")
    path, query = (urllib.parse.quote(each, _ESCAPED_ALREADY) for each in (parts.path, parts.query))
    request = urllib.request.Request(
        urllib.parse.urlunsplit((parts.scheme, host, path, query, "")),
        headers={"Accept": accept, "User-Agent": "hutch"},
    )
    if credentials:
        pair = credentials if ":" in credentials else f"{credentials}:"
        token = base64.b64encode(urllib.parse.unquote_to_bytes(pair)).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return request


class _Redirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, request: urllib.request.Request, *answer: Any) -> Any:
        response, *_, target = answer
        response.close()  # or its body would be read, however long
        if urllib.parse.urlsplit(target).scheme not in ("https", request.type):
            raise PolicyError(
                f"{quote(without_secrets(request.full_url))} redirects to "
                f"{quote(without_secrets(target))}, which is less secure; use another address"
            )
        return super().redirect_request(request, *answer)
