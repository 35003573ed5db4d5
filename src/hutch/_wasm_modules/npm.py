"""Reading one file of an npm package, from `node_modules` or from a registry. No script is run."""

import base64
import gzip
import hashlib
import io
import json
import os
import posixpath
import re
import tarfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from hutch._model.error_text import quote
from hutch._model.errors import BackendError, PolicyError
from hutch._wasm_modules import download
from hutch._wasm_modules.module_errors import too_large

DEFAULT_REGISTRY = "https://registry.npmjs.org"

_SPECIFIER = re.compile(
    r"(?P<package>(?:@\w[\w.~-]*/)?\w[\w.~-]*)(?:@(?P<version>\w[\w.+-]*))?/(?P<file>[^\\:\0]+)",
    re.ASCII,
)
_SHORT_LISTING = "application/vnd.npm.install-v1+json, application/json;q=0.8"
_LARGEST_LISTING = 32 * 2**20
_STRONGEST_FIRST = ("sha512", "sha384", "sha256")
_MOST_EXPANSION = 8
_MOST_MEMBERS = 50_000


class Specifier(NamedTuple):
    package: str
    version: str | None
    file: str


def fetch(wanted: Specifier, max_size: int, registry: str | None, *, pinned: bool) -> bytes:
    """`pinned` says that the caller will check the file against a digest of its own."""
    registry = (
        registry
        or os.environ.get("npm_config_registry")  # noqa: SIM112 (npm reads both)
        or os.environ.get("NPM_CONFIG_REGISTRY")
        or DEFAULT_REGISTRY
    )
    address, integrity = _look_up(wanted, registry.rstrip("/"))
    tarball = download.get(address, max_size)
    _check_integrity(tarball, integrity, wanted.package, pinned)
    return _extract(tarball, wanted, max_size)


def parse(specifier: str) -> Specifier:
    found = _SPECIFIER.fullmatch(specifier)
    if not found or found["file"].startswith("/") or ".." in found["file"].split("/"):
        raise PolicyError(
            f"{quote('npm:' + specifier)} must name a package and a file in it, as in "
            "'npm:name/file.wasm' or 'npm:@scope/name@1.2.3/dist/file.wasm'; "
            "a version is exact or a tag, not a range"
        )
    return Specifier(found["package"], found["version"], posixpath.normpath(found["file"]))


def installed_path(wanted: Specifier) -> str | None:
    """As Node looks for it: from the working directory upward."""
    for parent in (Path.cwd(), *Path.cwd().parents):
        folder = parent / "node_modules" / wanted.package
        if os.path.isdir(folder) and wanted.version in (None, _version_in(folder)):
            return str(folder / wanted.file)
    return None


def _version_in(folder: Path) -> object:
    try:
        return json.loads((folder / "package.json").read_bytes())["version"]
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _look_up(wanted: Specifier, registry: str) -> tuple[str, str]:
    """The tarball's address, and its integrity field."""
    url = f"{registry}/{wanted.package.replace('/', '%2f')}"
    body = download.get(url, _LARGEST_LISTING, _SHORT_LISTING)
    asked = wanted.version or "latest"
    try:
        listing: Any = json.loads(body)
        versions, tags = listing["versions"], listing.get("dist-tags", {})
        if (release := versions.get(tags.get(asked, asked))) is None:
            raise PolicyError(
                f"npm package {wanted.package} has no version {quote(asked)}; "
                f"choose from {quote([*tags, *list(versions)[-5:]])}"
            )
        address, integrity = release["dist"]["tarball"], release["dist"].get("integrity") or ""
        if address.startswith(f"{download.without_secrets(registry)}/"):
            address = registry + address.removeprefix(download.without_secrets(registry))
        return address, " ".join(integrity.split())
    except PolicyError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BackendError(
            f"{quote(download.without_secrets(url))} did not answer as an npm registry does; "
            "check registry="
        ) from None


def _check_integrity(tarball: bytes, integrity: str, package: str, pinned: bool) -> None:
    """Subresource Integrity: only the strongest algorithm that is listed counts."""
    listed = [entry.partition("?")[0] for entry in integrity.split()]
    for algorithm in _STRONGEST_FIRST:
        if any(entry.startswith(f"{algorithm}-") for entry in listed):
            digest = base64.b64encode(hashlib.new(algorithm, tarball).digest()).decode()
            if f"{algorithm}-{digest}" in listed:
                return
            raise BackendError(
                f"npm package {package} does not match its registry's integrity field, so it was "
                "damaged or replaced on the way; try again, or use another registry"
            )
    if not pinned:
        raise PolicyError(
            f"the registry gives no integrity field stronger than SHA-1 for npm package {package}; "
            "give the file's own digest with sha256="
        )


def _extract(tarball: bytes, wanted: Specifier, max_size: int) -> bytes:
    name = f"npm package {wanted.package}"
    others = []
    try:
        with (
            _Unpacked(tarball, _MOST_EXPANSION * max_size + 2**20, name) as unpacked,
            tarfile.open(fileobj=unpacked, mode="r:") as archive,
        ):
            for count, member in enumerate(archive):
                if count > _MOST_MEMBERS:
                    raise PolicyError(f"{name} has over {_MOST_MEMBERS:,} files; install it first")
                path = posixpath.normpath(member.name).partition("/")[2]  # below `package/`
                if member.isreg() and path == wanted.file:
                    if member.size > max_size:
                        raise too_large(f"{quote(path)} in {name}", max_size)
                    return archive.extractfile(member).read()  # type: ignore[union-attr]
                if member.isreg() and path.endswith(".wasm"):
                    others.append(path)
    except (tarfile.TarError, OSError, EOFError, zlib.error, RecursionError):
        raise BackendError(f"{name} is not a readable tarball; try another version") from None
    advice = f"choose from {quote(others)}" if others else "it holds no .wasm file at all"
    raise PolicyError(f"{name} has no file {quote(wanted.file)}; {advice}")


class _Unpacked(gzip.GzipFile):
    """Refuses to go past `limit`, which a header's size field could otherwise ask for."""

    def __init__(self, packed: bytes, limit: int, name: str) -> None:
        super().__init__(fileobj=io.BytesIO(packed))
        self._limit = limit
        self._refusal = too_large(f"{name}, unpacked,", limit)

    def read(self, size: int | None = -1) -> bytes:
        if size is None or not 0 <= size <= self._limit - self.tell():
            raise self._refusal
        return super().read(size)

    def seek(self, offset: int, whence: int = 0) -> int:
        if offset > self._limit:
            raise self._refusal
        return super().seek(offset, whence)
