"""Where packages come from, as the caller has set that up."""

import base64
import os
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote as percent_encode, unquote, urlsplit

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError

_MAX_SETTINGS = 2**20


@dataclass(frozen=True)
class Login:
    """Without a `user`, the password is a bearer token."""

    user: str | None = field(repr=False)
    password: str = field(repr=False)

    def text(self) -> str:
        return self.password if self.user is None else f"{self.user}:{self.password}"

    @property
    def key(self) -> str:
        """The part that is secret. Some indexes take a token in place of the user."""
        return self.password or self.user or ""

    def encodings(self) -> list[str]:
        """How it might turn up in a message."""
        whole = base64.b64encode(os.fsencode(self.text())).decode()
        return [self.key, percent_encode(os.fsencode(self.key), ""), whole]


class IndexSource(NamedTuple):
    role: str
    """The installer's name for it, such as "extra-index-url" or "@acme:registry"."""
    place: str
    """A URL without credentials, or a path on the host."""
    login: Login | None = None

    @property
    def is_local(self) -> bool:
        return "://" not in self.place

    @property
    def authority(self) -> str:
        """Its host and port, as `network` takes them."""
        url = urlsplit(self.place)
        return url.netloc if url.port else f"{url.netloc}:{443 if url.scheme == 'https' else 80}"


class PackageIndex(NamedTuple):
    sources: tuple[IndexSource, ...]
    certificate_files: tuple[str, ...] = ()
    """The authorities to trust, as files or folders."""
    certificates: str = ""
    """More of them."""
    unverified: tuple[str, ...] = ()
    """The hosts, each perhaps with a port, whose certificates the caller does not want checked."""

    def is_verified(self, source: IndexSource) -> bool:
        url = urlsplit(source.place)
        return url.scheme == "https" and not {url.hostname, source.authority} & {*self.unverified}

    def authorities(self) -> bytes:
        """All of the certificates. Blocks."""
        from hutch._egress.trust import certificates_in, read_certificates

        found = certificates_in(self.certificates.encode("ascii", "ignore"))
        for path in self.certificate_files:
            try:
                found += read_certificates(path)
            except OSError as error:
                raise PolicyError(
                    f"the index's certificates at {quote(path)} cannot be read: {error.strerror}; "
                    "correct that setting"
                ) from None
        return found


def source_of(role: str, text: str) -> IndexSource:
    """Take the credentials out of a URL. No error quotes it, since it may hold some."""
    if "://" not in text and not text.startswith("file:"):
        return IndexSource(role, os.path.abspath(os.path.expanduser(text)))
    try:
        url = urlsplit(text)
        is_usable = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        url, is_usable = urlsplit(""), False
    if url.scheme == "file":
        return IndexSource(role, unquote(url.path))
    if not is_usable:
        raise PolicyError(
            f"the setting {role} is not an http, https or file URL; correct it, and "
            "percent-encode any password in it"
        )
    credentials, _, authority = url.netloc.rpartition("@")
    user, _, password = map(unquote, credentials.partition(":"))
    login = Login(user, password) if credentials else None
    return IndexSource(role, url._replace(netloc=authority.lower()).geturl(), login)


def read_settings(path: str) -> str:
    """Empty if there is no such file, or it lies where this user may not look."""
    if not os.access(path, os.F_OK):
        return ""
    try:
        with open(path, "rb") as file:
            content = file.read(_MAX_SETTINGS + 1)
    except OSError as error:
        raise PolicyError(f"{quote(path)} cannot be read: {error.strerror}") from None
    if len(content) > _MAX_SETTINGS:
        raise PolicyError(f"{quote(path)} is over 1 MiB, so it is no file of settings; check it")
    is_wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # as PowerShell saves text
    return content.decode("utf-16" if is_wide else "utf-8-sig", "replace").replace("\r\n", "\n")
