"""Real clients, with no setting of their own: through a tunnel, and where the proxy ends TLS."""

import base64
import hashlib
import io
import json
import shlex
import shutil
import subprocess
import tarfile
from importlib.util import find_spec

import pytest
from support_network import publish_wheel

import hutch

VALUE = "sk-clients-4f9ab7c1"
FETCH = "fetch(process.argv[1]).then(r => r.text()).then(console.log, e => console.log(e.cause))"
GET = """require(process.argv[1].split(":")[0]).get(process.argv[1], r => r.pipe(process.stdout))"""

CLIENTS = {
    "curl": "curl -sS {url}/hello",
    "curl-socks": "curl -sS -x $HUTCH_SOCKS_PROXY {url}/hello",
    "requests": "python -c \"import requests; print(requests.get('{url}/hello').text)\"",
    "httpx": "python -c \"import httpx; print(httpx.get('{url}/hello').text)\"",
    "node-fetch": f"node -e {shlex.quote(FETCH)} {{url}}/hello",
    "node-get": f"node -e {shlex.quote(GET)} {{url}}/hello",
    "git": "git clone -q {url}/repo.git && cat repo/hello",
    "pip": "python -m pip -q install -t x -i {url}/simple demo && cat x/demo.py",
    "uv": "uv -q pip install --target x -i {url}/simple demo && cat x/demo.py",
    "npm": "npm install -s --no-audit --registry {url}/npm/ demo && cat node_modules/demo/hello",
}


def publish_npm(site, url):
    (site / "npm").mkdir()
    about = {"name": "demo", "version": "1.0.0"}
    with tarfile.open(site / "demo.tgz", "w:gz") as archive:
        for name, content in {"package.json": json.dumps(about), "hello": "hello"}.items():
            entry = tarfile.TarInfo(f"package/{name}")
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content.encode()))
    digest = base64.b64encode(hashlib.sha512((site / "demo.tgz").read_bytes()).digest()).decode()
    about["dist"] = {"tarball": f"{url}/demo.tgz", "integrity": f"sha512-{digest}"}
    listing = {"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": about}}
    (site / "npm/demo").write_text(json.dumps(listing))


def publish_repository(site):
    author = "-c user.name=test -c user.email=test@example.org"
    steps = f"git init -q && git add hello && git {author} commit -qm hello && mv .git repo.git"
    subprocess.run(
        f"{steps} && git -C repo.git update-server-info", shell=True, cwd=site, check=True
    )


def options(server, route):
    # By a name that only the proxy can resolve, so that no client can take it for its loopback.
    host = f"api.test:{server.port}"
    secrets = {"KEY": hutch.Secret(VALUE, host)} if route == "secret" else None
    url = server.url.replace("localhost", "api.test")
    return url, {"network": [host, f"127.0.0.1:{server.port}"], "secrets": secrets}


def cases():
    for client in CLIENTS:
        yield client, "secret"
        if client in ("pip", "uv", "npm"):  # which shun plain HTTP
            yield pytest.param(client, "tunnel", marks=[] if client == "uv" else pytest.mark.slow)
        else:
            yield from ((client, "tunnel"), (client, "plain"))


@pytest.mark.parametrize(("client", "route"), list(cases()))
def test_a_client_needs_no_setting(sandbox, request, site, client, route):
    program = CLIENTS[client].split()[0]
    if program not in ("python", "uv") and not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    if client == "pip" and not find_spec("pip"):
        pytest.skip("pip is not installed")
    url, access = options(request.getfixturevalue("web" if route == "plain" else "tls"), route)
    publish_wheel(site)
    publish_npm(site, url)
    if client == "git":
        publish_repository(site)
    result = sandbox(**access, timeout=100).exec(CLIENTS[client].replace("{url}", url))
    assert result.stdout.strip() == "hello", result.stderr


@pytest.mark.timeout(900)
def test_a_node_that_knows_of_proxies_itself(sandbox, backend_named, tls):
    url, access = options(tls, "secret")
    box = sandbox(**access, backend=backend_named("docker", image="node"))
    for code in (FETCH, GET):
        result = box.exec(["node", "-e", code, f"{url}/hello"])
        assert (result.stdout.strip(), result.stderr) == ("hello", "")
    denied = box.exec(["node", "-e", FETCH, url.replace("api", "other")]).stdout
    assert f"hutch denied other.test:{tls.port}" in denied


@pytest.mark.needs("node")
def test_node_is_told_which_host_was_denied_and_keeps_its_options(sandbox, tls):
    box = sandbox(network=[tls.host], env={"NODE_OPTIONS": "--title=mine"})
    denied = box.exec(["node", "-e", FETCH, f"https://other.test:{tls.port}/"]).stdout
    assert f"hutch denied other.test:{tls.port}" in denied
    cell = box.interpreter("node").run(f"await (await fetch('{tls.url}/hello')).text()")
    assert cell.value == "'hello'"
    title = box.exec("node -p process.title")
    assert (title.stdout, title.stderr) == ("mine\n", "")
