"""The caller's npm registries, from where npm looks for its own."""

import base64
import json
import os
import re
import shutil
from collections.abc import Iterator
from urllib.parse import urlsplit

from hutch._model.errors import PolicyError
from hutch._sandbox.packages.index import IndexSource, Login, PackageIndex, read_settings, source_of

_NPM = "https://registry.npmjs.org/"
_PREFIX = "npm_config_"
_VARIABLE = re.compile(r"\$\{([^${}?]+)(\?)?\}")


def read() -> PackageIndex:
    """Not a project's own .npmrc, which sandboxed code could have written. Blocks."""
    variables = {
        _option(name[len(_PREFIX) :]): value
        for name, value in os.environ.items()
        if name.lower().startswith(_PREFIX) and value
    }
    lines = [line for path in _files(variables) for line in _parse(read_settings(path))]
    settings = {"registry": _NPM} | dict(lines) | variables
    roles = [name for name in settings if re.fullmatch(r"(@[\w.~-]+:)?registry", name)]
    sources = tuple(_source(role, settings) for role in roles)
    files = (settings.get("cafile"), os.environ.get("NODE_EXTRA_CA_CERTS"))
    inline = [value for name, value in (*lines, *variables.items()) if name in ("ca", "ca[]")]
    is_strict = settings.get("strict-ssl", "").lower() != "false"
    return PackageIndex(
        sources,
        tuple(os.path.expanduser(path) for path in files if path),
        "\n".join(inline).replace("\\n", "\n"),
        () if is_strict else tuple(source.authority for source in sources),
    )


def _option(variable: str) -> str:
    if variable.startswith("//"):
        return variable
    return variable[:1].lower() + variable[1:].lower().replace("_", "-")


def _files(variables: dict[str, str]) -> list[str]:
    """Lowest precedence first."""
    node = os.path.realpath(shutil.which("node") or "/usr/bin/node")
    prefix = variables.get("prefix") or os.path.dirname(os.path.dirname(node))
    system = [f"{prefix}/etc/npmrc", *(["/etc/npmrc"] if prefix == "/usr" else [])]
    named = variables.get("globalconfig")
    paths = [*([named] if named else system), variables.get("userconfig", "~/.npmrc")]
    return list(map(os.path.expanduser, paths))


def _parse(text: str) -> Iterator[tuple[str, str]]:
    for line in map(str.strip, text.split("\n")):
        name, equals, value = map(str.strip, line.partition("="))
        if equals and not line.startswith((";", "#")):
            yield _expand(_unquote(name)), _expand(_unquote(value))


def _unquote(text: str) -> str:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        try:
            return str(json.loads(text))
        except ValueError:
            return text[1:-1]
    return re.sub(r"\\([;#\\])", r"\1", re.split(r"(?<!\\)[;#]", text)[0].strip())


def _expand(text: str) -> str:
    return _VARIABLE.sub(lambda found: os.environ.get(found[1], "" if found[2] else found[0]), text)


def _source(role: str, settings: dict[str, str]) -> IndexSource:
    source = source_of(role, settings[role])
    if source.is_local:
        raise PolicyError(f"npm's setting {role} must be an http or https URL; correct it")
    source = source._replace(place=f"{source.place.rstrip('/')}/")
    url = urlsplit(source.place)
    scope = f"//{url.netloc}{url.path}"
    while len(scope) > len("//") and not source.login:  # the longest path that has one counts
        source = source._replace(login=_login(scope, settings))
        scope = scope[:-1] if scope.endswith("/") else scope[: scope.rindex("/") + 1]
    return source


def _login(scope: str, settings: dict[str, str]) -> Login | None:
    token, pair, user, password = (
        settings.get(f"{scope}:{name}") for name in ("_authToken", "_auth", "username", "_password")
    )
    try:
        if token:
            return Login(None, token)
        if pair:
            return Login(*os.fsdecode(base64.b64decode(pair)).partition(":")[::2])
        return Login(user, os.fsdecode(base64.b64decode(password))) if user and password else None
    except ValueError:
        raise PolicyError(f"npm's password for {scope} is not base64; run `npm login`") from None
