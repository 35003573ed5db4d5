"""The user's login for a registry, from where `docker login` keeps it.

Not `docker.auth`: it runs a helper with no timeout, even one planted in the current folder.
"""

import base64
import json
import os
import subprocess

from hutch._backends.docker.endpoint import client_config
from hutch._launch.programs import runtimes
from hutch._model.error_text import quote
from hutch._model.errors import BackendError

_HUB = "docker.io"
_HUB_KEY = "https://index.docker.io/v1/"
_HUB_NAMES = (_HUB, "index.docker.io", "registry-1.docker.io")
_HELPER_TIMEOUT = 60


def with_registry(image: str) -> str:
    """The image's name with its registry in front, which Docker Hub's may leave out."""
    first, slash, _ = image.partition("/")
    is_host = slash and (first == "localhost" or "." in first or ":" in first)
    return image if is_host else f"{_HUB}/{image}"


def login_for(image: str) -> dict[str, str] | None:
    """Blocks: a credential helper is a program."""
    registry = _host(with_registry(image))
    config = client_config()
    helpers = {_host(key): name for key, name in (config.get("credHelpers") or {}).items()}
    if helper := helpers.get(registry) or config.get("credsStore"):
        return _from_helper(helper, _HUB_KEY if registry == _HUB else registry)
    for key, entry in (config.get("auths") or {}).items():
        if _host(key) == registry:
            return _from_entry(entry, registry)
    return None


def _host(address: str) -> str:
    host = address.split("://")[-1].partition("/")[0]
    return _HUB if host in _HUB_NAMES else host


def _from_entry(entry: dict[str, str], registry: str) -> dict[str, str] | None:
    if token := entry.get("identitytoken"):
        return {"identitytoken": token}
    try:
        username, _, password = base64.b64decode(entry.get("auth", "")).decode().partition(":")
    except ValueError:
        raise BackendError(
            f"the saved login for {quote(registry)} is damaged; run `docker login` again"
        ) from None
    return {"username": username, "password": password} if username else None


def _from_helper(helper: str, address: str) -> dict[str, str] | None:
    """None if the helper fails or has no login, so that public images can still be pulled."""
    suffix = ".exe" if os.name == "nt" else ""
    program = runtimes.which(f"docker-credential-{helper}{suffix}", os.environ.get("PATH", ""))
    if program is None:
        return None
    try:
        answer = subprocess.run(
            [program, "get"],
            input=address.encode(),
            capture_output=True,
            timeout=_HELPER_TIMEOUT,
            check=True,
        )
        login = json.loads(answer.stdout)
        username, secret = login["Username"], login["Secret"]
    except (OSError, subprocess.SubprocessError, ValueError, KeyError, TypeError):
        return None
    if username == "<token>":
        return {"identitytoken": secret}
    return {"username": username, "password": secret}
