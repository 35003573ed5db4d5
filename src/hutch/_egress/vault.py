"""A sandbox's secrets, and the placeholders that stand for them inside."""

import base64
import binascii
import os
from collections.abc import Mapping
from typing import NamedTuple

from hutch._egress.http_peer import Headers
from hutch._egress.refusals import Denied
from hutch._egress.scrub import encoded_forms
from hutch._model.hosts import Target
from hutch._model.secret import Secret

_MAX_USES = 16


class FilledHeaders(NamedTuple):
    headers: Headers
    names: tuple[str, ...]
    """The secrets that went in."""
    originals: dict[bytes, bytes]
    """Maps each re-encoded Basic credential to the one that the code sent."""


class Vault:
    def __init__(self, secrets: Mapping[str, Secret], *, for_index: bool = False) -> None:
        self._for_index = for_index
        self._secrets = secrets
        self.placeholders = {name: f"hutch-secret-{os.urandom(16).hex()}" for name in secrets}
        self._redactions = {
            form: self.placeholders[name].encode()
            for name, secret in secrets.items()
            for form in encoded_forms(secret._value)
        }

    def has_any_for(self, target: Target) -> bool:
        return any(secret._is_for(target) for secret in self._secrets.values())

    def redactions_for(self, target: Target) -> dict[bytes, bytes]:
        """What to replace in its replies. That is every secret: one service may have two hosts."""
        return self._redactions if self.has_any_for(target) else {}

    def fill(self, method: bytes, headers: Headers, target: Target) -> FilledHeaders:
        """Put in the secrets that are for `target`. The caller has verified it over TLS."""
        used: list[str] = []

        def swap(text: bytes) -> bytes:
            for name, secret in self._secrets.items():
                if secret._is_for(target):
                    placeholder = self.placeholders[name].encode()
                    used.extend([name] * text.count(placeholder))
                    if len(used) > _MAX_USES:
                        raise Denied(target, f"a request may use secrets {_MAX_USES} times")
                    text = text.replace(placeholder, secret._value.encode())
            return text

        filled, originals = [], {}
        for key, value in headers:
            if login := _basic_login(value):  # as git and `curl -u` send a token
                scheme, token = value.split()
                if self._for_index:  # see IndexAccess
                    login = login.removeprefix(b":")
                if (real := swap(login)) != login:
                    originals[base64.b64encode(real)] = token
                    value = scheme + b" " + base64.b64encode(real)
            filled.append((key, swap(value)))
        if used and self._for_index and method not in (b"GET", b"HEAD"):
            raise Denied(target, "the index's credentials are for downloads only")
        return FilledHeaders(filled, tuple(dict.fromkeys(used)), originals)


def _basic_login(value: bytes) -> bytes | None:
    words = value.split()
    if len(words) != 2 or words[0].lower() != b"basic":
        return None
    try:
        return base64.b64decode(words[1], validate=True)
    except binascii.Error:
        return None
