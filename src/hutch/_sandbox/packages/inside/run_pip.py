"""Runs in the installer's sandbox, on Python 3.8 or later: installs request.json with pip."""

from __future__ import annotations

import base64
import glob
import importlib.util
import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote, urljoin

LAYER = Path("layer").resolve()

_STARTS_A_PROGRAM = (
    *("subprocess.Popen", "os.system", "os.exec", "os.spawn", "os.posix_spawn"),
    *("os.fork", "os.forkpty"),
)


def main() -> None:
    request = json.loads(Path("request.json").read_text())
    configure(request)
    # pip lists each one. On landlock, an editable package's folder exists but may not be read.
    sys.path[:] = filter(can_be_searched, sys.path)
    if not importlib.util.find_spec("pip"):
        sys.path.insert(0, find_pip(request["sources"]))
    options = ["--target", str(LAYER), "--no-warn-conflicts"]
    if not request["scripts"]:
        options += ["--only-binary", ":all:"]
        sys.addaudithook(refuse_programs)
    if sys.argv[1:]:  # pip writes it into the first line of each script
        sys.executable = sys.argv[1]
    LAYER.mkdir()
    sys.argv[1:] = ["install", *options, "--", *request["packages"]]
    try:
        runpy.run_module("pip", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if end.code:
            raise
    finish()


def can_be_searched(path: str) -> bool:
    try:
        os.listdir(path)
    except OSError as error:
        return not isinstance(error, PermissionError)
    return True


def refuse_programs(event: str, _: object) -> None:
    """In spite of --only-binary, pip builds a source archive that a wheel requires by its URL."""
    if event in _STARTS_A_PROGRAM:
        raise PermissionError("no package may be built from source here")


def configure(request: dict[str, Any]) -> None:
    """By variables, which also reach the pip that fetches what a build needs."""
    settings: dict[str, list[str]] = {"trusted-host": request["unverified"]}
    for source in request["sources"]:
        settings.setdefault(source["role"], []).append(address_of(source))
    if "index-url" not in settings:
        extra = settings.pop("extra-index-url", [])
        settings.update({"index-url": extra[:1], "extra-index-url": extra[1:]})
        settings["no-index"] = [] if extra else ["1"]
    if os.path.exists("authorities.pem"):
        bundle = os.path.abspath("authorities.pem")
        os.environ.update(PIP_CERT=bundle, SSL_CERT_FILE=bundle, REQUESTS_CA_BUNDLE=bundle)
    for name in ("no-input", "no-cache-dir", "disable-pip-version-check", "no-color"):
        settings[name] = ["1"]
    settings.update({"config-file": [os.devnull], "progress-bar": ["off"], "retries": ["2"]})
    settings["root-user-action"] = ["ignore"]
    for name, values in settings.items():
        os.environ[f"PIP_{name.upper().replace('-', '_')}"] = " ".join(values)


def address_of(source: dict[str, str]) -> str:
    if "copy" in source:
        copy = Path(source["copy"]).resolve()
        copy.mkdir(parents=True, exist_ok=True)
        page = copy / os.path.basename(source["place"])
        return (page if page.is_file() else copy).as_uri()
    if "variable" not in source:
        return source["place"]
    user, _, password = login_of(source).partition(b":")
    return source["place"].replace("://", f"://{quote(user, '')}:{quote(password, '')}@", 1)


def login_of(source: dict[str, str]) -> bytes:
    """A placeholder stands for both the user and the password."""
    login = os.fsencode(os.environ[source["variable"]])
    return login if b":" in login else b":" + login


def find_pip(sources: list[dict[str, str]]) -> str:
    """pip runs straight from its wheel."""
    for folder in (f"{os.path.dirname(os.__file__)}/ensurepip/_bundled", os.getcwd(), "sources/*"):
        if wheels := glob.glob(f"{folder}/pip-*.whl"):
            return os.path.abspath(max(wheels))
    for source in sources:
        if source["role"] != "find-links" and "copy" not in source:
            try:
                return fetch_pip(source)
            except (OSError, ValueError) as error:
                print(f"{source['place']} gave no pip: {error}")
    sys.exit("this Python has no pip, and the index has none for it; install pip beside it")


def fetch_pip(source: dict[str, str]) -> str:
    import html
    import re
    from urllib.request import Request, urlopen

    def fetch(url: str) -> tuple[str, bytes]:
        request = Request(url, headers={"Accept": "text/html"})
        if "variable" in source and urljoin(url, "/") == urljoin(source["place"], "/"):
            login = base64.b64encode(login_of(source)).decode()
            request.add_unredirected_header("Authorization", f"Basic {login}")
        with urlopen(request, timeout=60) as reply:
            return reply.url, reply.read()

    page, links = fetch(f"{source['place'].rstrip('/')}/pip/")
    fitting = []
    for link in map(html.unescape, re.findall(r"<a [^<]*", links.decode(errors="replace"))):
        wheel = re.search(r'href="([^"#]*pip-(\d+(?:\.\d+)*)-py3-none-any\.whl[^"#]*)', link)
        oldest = re.search(r'data-requires-python="[^"]*>=\s*3\.(\d+)', link)
        is_too_new = oldest and int(oldest[1]) > sys.version_info.minor
        if wheel and not is_too_new and "data-yanked" not in link:
            fitting.append(([*map(int, wheel[2].split("."))], wheel[1]))
    _, newest = max(fitting)
    Path("pip.whl").write_bytes(fetch(urljoin(page, newest))[1])
    return os.path.abspath("pip.whl")


def finish() -> None:
    # On PYTHONPATH, a backport such as `dataclasses` would hide the standard library's module.
    for path in LAYER.iterdir():
        name = path.stem if path.suffix == ".py" else path.name
        if name in getattr(sys, "stdlib_module_names", ()) and importlib.util.find_spec(name):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    if any(LAYER.glob("*.pth")):
        with open(LAYER / "sitecustomize.py", "ab") as file:
            file.write(b"\n" + Path("site_hook.py").read_bytes())


if __name__ == "__main__":
    main()
