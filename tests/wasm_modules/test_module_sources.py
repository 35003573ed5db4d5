"""Loading modules. Every server here is the test's own, and so is the default registry."""

import asyncio
import base64
import gzip
import hashlib
import os
import random
import ssl
import subprocess
import tarfile
import threading
import time
from pathlib import Path

import pytest
from support_modules import answer, digest_field, serving, tarball

import hutch
from hutch._wasm_modules import download, npm
from hutch._wasm_modules.sources import HEADER, load_module

MODULE = HEADER + b"\0\x04\x03one"
OTHER = HEADER + b"\0\x04\x03two"
DIGEST = hashlib.sha256(MODULE).hexdigest()


@pytest.fixture(autouse=True)
def site(monkeypatch, tmp_path):
    with serving() as site:
        monkeypatch.setattr(npm, "DEFAULT_REGISTRY", site.url)
        for name in list(os.environ):
            if name.lower().endswith(("_proxy", "npm_config_registry")):
                monkeypatch.delenv(name)
        monkeypatch.setenv("HUTCH_HOME", str(tmp_path / "home"))
        monkeypatch.chdir(tmp_path)
        yield site


def test_a_path_bytes_and_a_url_give_the_same_module(site):
    Path("a b.wasm").write_bytes(MODULE)
    site.pages["/a%20%C3%A9.wasm"] = MODULE
    urls = [f"{site.url}/a é.wasm", f"{site.url.upper()}/a%20%C3%A9.wasm?x=1"]
    for source in ["a b.wasm", Path("a b.wasm"), MODULE, bytearray(MODULE), *urls]:
        assert load_module(source)[1:] == (MODULE, DIGEST)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\r\n(module)", "text format"),
        (b"<!doctype html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (gzip.compress(MODULE, mtime=0), "compressed"),
        (b"\x7fELF\x02", "native program"),
        (b"\0asm\x0d\0\x01\0", "component"),
        (b"\0asm\x01", "cut short"),
        (b'{"wasm": [{"path": "other.wasm"}]}', "starts with"),
    ],
)
def test_what_is_not_a_module_is_named(content, cause):
    with pytest.raises(hutch.PolicyError, match=f"not a WebAssembly module.*{cause}"):
        load_module(content)


def test_bad_sources_name_the_fix():
    Path("tool.wasm").write_bytes(MODULE)
    os.mkfifo("pipe.wasm")
    for source, message in [
        ("tol.wasm", "did you mean 'tool.wasm'"),
        (".", "not a plain file"),
        ("pipe.wasm", "not a plain file"),
        ("a\0b", "character"),
        ("file:///tool.wasm", "must start with https://"),
        ("http://", "not an address"),
        ("http://127.0.0.1:port/a.wasm", "not an address"),
        (7, "got int"),
    ]:
        with pytest.raises(hutch.PolicyError, match=message):
            load_module(source)


def test_a_digest_is_checked_for_every_kind_of_source(site):
    Path("m.wasm").write_bytes(OTHER)
    site.pages["/m.wasm"] = OTHER
    site.publish("kit", {"1.0.0": tarball({"m.wasm": OTHER})})
    for source in [OTHER, "m.wasm", f"{site.url}/m.wasm", "npm:kit/m.wasm"]:
        with pytest.raises(hutch.PolicyError, match=f"not {DIGEST}"):
            load_module(source, sha256=DIGEST)
    with pytest.raises(hutch.PolicyError, match=f"not {DIGEST}"):
        load_module(f"{site.url}/m.wasm#SHA256={DIGEST}")
    assert load_module(MODULE, sha256=f"SHA256:{DIGEST.upper()}\n").content == MODULE
    for source, sha256 in [(MODULE, "abc"), (MODULE, ""), (f"{site.url}/m.wasm#sha256=", None)]:
        with pytest.raises(hutch.PolicyError, match="64 hexadecimal"):
            load_module(source, sha256=sha256)
    with pytest.raises(hutch.PolicyError, match="only #sha256="):
        load_module(f"{site.url}/m.wasm#sha512={DIGEST}")


def test_a_pinned_download_is_fetched_once_unless_the_copy_is_damaged(site, tmp_path):
    site.pages["/m.wasm"] = MODULE
    url = f"{site.url}/m.wasm#sha256={DIGEST}"
    assert [load_module(url).content, load_module(url).content] == [MODULE, MODULE]
    assert len(site.requests) == 1
    next(tmp_path.rglob(f"{DIGEST}.wasm")).write_bytes(OTHER)
    assert load_module(url).content == MODULE
    assert len(site.requests) == 2


def test_a_download_leaves_the_callers_event_loop_free(site):
    asked, answered = threading.Event(), threading.Event()
    site.pages["/m.wasm"] = lambda request: (
        asked.set(),
        answer(request, 404 if answered.wait(20) else 503, {}),
    )

    async def meanwhile():
        running = asyncio.create_task(hutch.arun_file(f"{site.url}/m.wasm"))
        await asyncio.to_thread(asked.wait, 60)
        answered.set()
        await running

    with pytest.raises(hutch.PolicyError, match="HTTP 404"):
        asyncio.run(meanwhile())


def test_size_is_capped_whatever_the_server_says(site):
    sent = []

    def endless(request):
        answer(request, 200, {}, HEADER)
        for _ in range(1024):
            sent.append(request.wfile.write(bytes(2**16)))

    Path("big.wasm").write_bytes(HEADER + bytes(2000))
    site.pages["/endless"] = endless
    site.pages["/boast"] = lambda request: answer(request, 200, {"Content-Length": 2**40})
    for source in [HEADER + bytes(2000), "big.wasm", f"{site.url}/endless", f"{site.url}/boast"]:
        with pytest.raises(hutch.PolicyError, match="larger than 1k"):
            load_module(source, max_size=1024)
    assert len(sent) < 1024


def test_a_failing_server_is_hutchs_failure_and_a_wrong_address_the_callers(site, monkeypatch):
    def drip(request):
        answer(request, 200, {})
        for _ in range(500):
            request.wfile.write(b"\0")
            time.sleep(0.02)

    monkeypatch.setattr(download, "LONGEST_DOWNLOAD", 0.2)
    site.pages["/drip"] = drip
    site.pages["/short"] = lambda request: answer(request, 200, {"Content-Length": 99}, MODULE)
    site.pages["/down"] = lambda request: answer(request, 503, {})
    with pytest.raises(hutch.BackendError, match="took over"):
        load_module(f"{site.url}/drip")
    monkeypatch.setattr(download, "LONGEST_DOWNLOAD", 60)
    for path, message in [("short", "bytes early"), ("down", "HTTP 503")]:
        with pytest.raises(hutch.BackendError, match=message):
            load_module(f"{site.url}/{path}")
    with pytest.raises(hutch.PolicyError, match="HTTP 404"):
        load_module(f"{site.url}/absent")


def test_credentials_reach_only_their_server_and_no_message(site):
    with serving() as other:
        other.pages["/m.wasm"] = MODULE
        site.pages["/m"] = lambda request: answer(request, 302, {"Location": f"{other.url}/m.wasm"})
        secret = site.url.replace("//", "//me:pass%40word@")
        module = load_module(f"{secret}/m?token=hush")
        assert module.content == MODULE
        assert module.name == f"module '{site.url}/m'"
        expected = f"Basic {base64.b64encode(b'me:pass@word').decode()}"
        assert site.requests[0].headers["Authorization"] == expected
        assert "Authorization" not in other.requests[0].headers
    with pytest.raises(hutch.PolicyError) as caught:
        load_module(f"{secret}/absent?token=hush")
    assert "word" not in str(caught.value) and "hush" not in str(caught.value)


def test_a_redirect_may_not_change_to_a_weaker_protocol(site):
    target = site.url.replace("http", "ftp")
    site.pages["/m"] = lambda request: answer(request, 302, {"Location": f"{target}/m.wasm"})
    with pytest.raises(hutch.PolicyError, match="less secure"):
        load_module(f"{site.url}/m")


@pytest.mark.needs("openssl")
def test_https_needs_a_trusted_certificate_and_stays_https(site, monkeypatch):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key -out cert"
    names = "-subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), *names.split()], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    with serving(tls) as secure:
        secure.pages["/m.wasm"] = site.pages["/m.wasm"] = MODULE
        secure.pages["/m"] = lambda request: answer(
            request, 302, {"Location": f"{site.url}/m.wasm"}
        )
        with pytest.raises(hutch.BackendError, match="CERTIFICATE_VERIFY_FAILED"):
            load_module(f"{secure.url}/m.wasm")
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        assert load_module(f"{secure.url}/m.wasm").content == MODULE
        with pytest.raises(hutch.PolicyError, match="less secure"):
            load_module(f"{secure.url}/m")
    assert site.requests == []


def test_npm_packages_come_from_node_modules_first(site, tmp_path, monkeypatch):
    folder = tmp_path / "node_modules/@org/kit"
    (folder / "dist").mkdir(parents=True)
    (folder / "dist/m.wasm").write_bytes(MODULE)
    (folder / "package.json").write_text('\ufeff{"version": "1.0.0"}\r\n')
    site.publish("@org/kit", {"2.0.0": tarball({"dist/m.wasm": OTHER})})
    monkeypatch.chdir(folder / "dist")
    for name in ["@org/kit", "@org/kit@1.0.0"]:
        assert load_module(f"npm:{name}/dist/m.wasm").content == MODULE
    assert site.requests == []
    assert load_module("npm:@org/kit@2.0.0/dist/m.wasm").content == OTHER


def test_a_registry_gives_the_latest_a_version_or_a_tag(site, monkeypatch):
    releases = {"1.0.0": tarball({"m.wasm": MODULE}), "2.0.0": tarball({"./m.wasm": OTHER})}
    with serving() as registry:
        registry.publish("kit", releases)
        assert load_module("npm:kit/m.wasm", registry=registry.url + "/").content == OTHER
        monkeypatch.setenv("npm_config_registry", registry.url)
        assert load_module("npm:kit@1.0.0/m.wasm").content == MODULE
        assert load_module("npm:kit@latest/m.wasm").content == OTHER
        with pytest.raises(hutch.PolicyError, match=r"no version '3'.*2\.0\.0"):
            load_module("npm:kit@3/m.wasm")
    assert site.requests == []


def test_the_strongest_integrity_field_must_match(site):
    good, bad = tarball({"m.wasm": MODULE}), tarball({"m.wasm": OTHER})
    site.publish("kit", {"1": bad}, f"{digest_field('sha256', bad)} {digest_field('sha512', good)}")
    with pytest.raises(hutch.BackendError, match="integrity"):
        load_module("npm:kit/m.wasm")
    for weak in ["", digest_field("sha1", good)]:
        site.publish("kit", {"1": good}, weak)
        with pytest.raises(hutch.PolicyError, match="sha256="):
            load_module("npm:kit/m.wasm")
    assert load_module("npm:kit/m.wasm", sha256=DIGEST).content == MODULE


@pytest.mark.parametrize(
    "name", ["kit", "kit/", "kit/../m.wasm", "../m.wasm", "kit@^1/m", "kit//m"]
)
def test_a_bad_npm_name_is_refused_before_any_request(site, name):
    with pytest.raises(hutch.PolicyError, match="must name a package and a file"):
        load_module(f"npm:{name}")
    assert site.requests == []


def test_bad_packages_are_refused(site, tmp_path):
    (tmp_path / "host.wasm").write_bytes(MODULE)
    header = tarfile.TarInfo("package/x")
    header.type, header.size = tarfile.XHDTYPE, 2**32
    for packed, error, message in [
        (tarball({"lib/n.wasm": MODULE}), hutch.PolicyError, "choose from.*lib/n.wasm"),
        (tarball({"m.wasm": str(tmp_path / "host.wasm")}), hutch.PolicyError, "has no file"),
        (tarball({"m.wasm": bytes(2**17)}), hutch.PolicyError, "larger than 64k"),
        (tarball({"pad": bytes(2**23), "m.wasm": MODULE}), hutch.PolicyError, "unpacked"),
        # A newer tarfile reads that header in pieces, and finds its end first.
        (gzip.compress(header.tobuf()), hutch.HutchError, "unpacked|not a readable"),
        (b"not a tarball", hutch.BackendError, "not a readable tarball"),
    ]:
        site.publish("kit", {"1": packed})
        with pytest.raises(error, match=message):
            load_module("npm:kit/m.wasm", max_size=2**16)
    local = b'{"versions": {"latest": {"dist": {"tarball": "file:///host.wasm"}}}}'
    for listing in [b"<html>", b"[]", b'{"versions": {"latest": {}}}', local]:
        site.pages["/kit"] = listing
        with pytest.raises(hutch.HutchError, match=r"npm registry does|not an address"):
            load_module("npm:kit/m.wasm")


def test_a_damaged_tarball_gives_only_hutchs_errors(site):
    chance = random.Random(7)
    plain = gzip.decompress(tarball({"é" * 60: b"x", "m.wasm": MODULE}))
    refused = 0
    for _ in range(60):
        damaged = bytearray(plain[: chance.randrange(1, 4000)])
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
        site.publish("kit", {"1": gzip.compress(damaged)})
        try:
            assert len(load_module("npm:kit/m.wasm").content) == len(MODULE)
        except hutch.HutchError:
            refused += 1
    assert 0 < refused < 60
