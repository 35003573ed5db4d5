"""The caller's Python index, from where pip and uv look for theirs."""

import os
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit

from hutch._model.error_text import quote
from hutch._model.errors import PolicyError
from hutch._sandbox.packages.index import IndexSource, Login, PackageIndex, read_settings, source_of

_PYPI = "https://pypi.org/simple"
_LISTS = ("index-url", "extra-index-url", "find-links")
_OPTIONS = (*_LISTS, "no-index", "cert", "trusted-host")
_VARIABLES = {  # the later of two for one option wins
    "UV_INDEX_URL": "index-url",
    "UV_DEFAULT_INDEX": "index-url",
    "UV_EXTRA_INDEX_URL": "extra-index-url",
    "UV_INDEX": "extra-index-url",
    "UV_FIND_LINKS": "find-links",
    "UV_INSECURE_HOST": "trusted-host",
    **{f"PIP_{name.upper().replace('-', '_')}": name for name in _OPTIONS},
}
_BUNDLES = ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE")
_NAMED = re.compile(r"([\w.-]+)=(.+)")

Settings = dict[str, list[str]]
"""Under pip's names. An index of uv's may be written `name=URL`."""


def read() -> PackageIndex:
    """Variables outrank files, and pip's outrank uv's. Blocks."""
    settings: Settings = {}
    for paths, parse in ((_uv_files(), _from_uv_file), (_pip_files(), _from_pip_file)):
        for path in paths:
            if text := read_settings(path):
                settings |= parse(path, text)
    for variable, name in _VARIABLES.items():
        if value := os.environ.get(variable, "").strip():
            is_commas = variable == "UV_FIND_LINKS"
            settings[name] = value.split(",") if is_commas else _words(name, value)
    settings["index-url"] = settings.get("index-url", [])[:1] or [_PYPI]
    if "".join(settings.get("no-index", [])).lower() in ("1", "true", "yes", "on", "y", "t"):
        settings["index-url"] = settings["extra-index-url"] = []
    sources = [_source(role, text) for role in _LISTS for text in settings.get(role, [])]
    bundles = settings.get("cert") or list(filter(None, map(os.environ.get, _BUNDLES)))
    return PackageIndex(
        tuple(each for each in sources if not each.is_local or os.path.exists(each.place)),
        tuple(map(os.path.expanduser, bundles[:1])),
        unverified=tuple(
            host.lower().rpartition("://")[2].rstrip("/")
            for host in settings.get("trusted-host", [])
        ),
    )


def _words(name: str, value: str) -> list[str]:
    return [value] if name in ("cert", "index-url") and value else value.split()


def _source(role: str, text: str) -> IndexSource:
    named = _NAMED.fullmatch(text)
    source = source_of(role, named[2] if named else text)
    if source.login or source.is_local:
        return source
    if named:
        prefix = f"UV_INDEX_{re.sub(r'[^A-Z0-9]', '_', named[1].upper())}"
        user, password = (
            os.environ.get(f"{prefix}_{part}", "") for part in ("USERNAME", "PASSWORD")
        )
        if user or password:
            return source._replace(login=Login(user, password))
    return source._replace(login=_from_netrc(urlsplit(source.place).hostname or ""))


def _from_netrc(host: str) -> Login | None:
    path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
    if not os.path.isfile(path):
        return None
    import netrc

    try:
        entry = netrc.netrc(path).hosts.get(host)  # not `default`, which is for other hosts
    except (netrc.NetrcParseError, OSError, ValueError):
        return None  # as pip does
    return Login(entry[0] or entry[1] or "", entry[2] or "") if entry else None


def _config_folders() -> tuple[list[str], str]:
    system = (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(os.pathsep)
    return system, os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")


def _pip_files() -> Iterator[str]:
    """Lowest precedence first."""
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return
    system, own = _config_folders()
    yield from (f"{folder}/pip/pip.conf" for folder in (*system, "/Library/Application Support"))
    yield "/etc/pip.conf"
    if not (named and os.path.exists(named)):
        yield os.path.expanduser("~/.pip/pip.conf")
        yield f"{own}/pip/pip.conf"
        yield os.path.expanduser("~/Library/Application Support/pip/pip.conf")
    yield f"{sys.prefix}/pip.conf"
    if named:
        yield named


def _uv_files() -> list[str]:
    """Not a project's own, which sandboxed code could have written."""
    if os.environ.get("UV_NO_CONFIG", "").lower() in ("1", "true", "yes", "on"):
        return []
    if named := os.environ.get("UV_CONFIG_FILE"):
        return [named]
    system, own = _config_folders()
    return [f"{folder}/uv/uv.toml" for folder in ("/etc", *system, own)]


@lru_cache(maxsize=8)  # each sandbox with packages asks
def _from_pip_file(path: str, text: str) -> Settings:
    import configparser

    parser = configparser.RawConfigParser(strict=False)
    try:
        parser.read_string(text)
    except configparser.Error:  # whose message quotes the line, perhaps with a password
        raise PolicyError(f"{quote(path)} is not valid; `pip config list` shows why") from None
    sections = filter(parser.has_section, ("global", "install"))
    found = {
        name.replace("_", "-").removeprefix("--"): value
        for section in sections
        for name, value in parser.items(section)
    }
    return {name: _words(name, value.strip()) for name, value in found.items() if name in _OPTIONS}


@lru_cache(maxsize=8)
def _from_uv_file(path: str, text: str) -> Settings:
    from hutch._model import safe_toml

    try:
        document = safe_toml.loads(text)
        table = document | document.get("pip", {})
        table["trusted-host"] = table.get("allow-insecure-host", [])
        found = {name: _texts(table[name]) for name in _OPTIONS if table.get(name)}
        for index in document.get("index", []):
            if not index.get("explicit"):
                role = "index-url" if index.get("default") else "extra-index-url"
                role = "find-links" if index.get("format") == "flat" else role
                name = f"{index['name']}=" if "name" in index else ""
                found.setdefault(role, []).insert(0, name + index["url"])
    except (ValueError, TypeError, KeyError, AttributeError):
        raise PolicyError(f"{quote(path)} is not valid; `uv pip list` shows why") from None
    return found


def _texts(value: Any) -> list[str]:
    return list(map(str, value if isinstance(value, list) else [value]))
